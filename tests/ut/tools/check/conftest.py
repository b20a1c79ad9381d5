import pytest

from vllm_ascend_sfa.tools.tiny_model.model import TinyModel


@pytest.fixture(scope="session")
def deepseek_directory(tmp_path_factory):
    return TinyModel("deepseek_v32").write(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="session")
def glm_directory(tmp_path_factory):
    return TinyModel("glm_moe_dsa").write(tmp_path_factory.mktemp("glm"))
