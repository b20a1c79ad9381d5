"""Moving cache rows between engines, to a shared pool, and to host memory."""

from functools import cache

from vllm_ascend_sfa.settings.connectors import ALIASES, PAIR, POOL

# vLLM has a connector of the offload's name, so `settings/connectors.py` points it to ours.
_MODULES = {PAIR: f"{__name__}.pair.connector", POOL: f"{__name__}.pool.connector"}


@cache
def register_connectors() -> None:
    """vLLM imports each one only when a configuration names it."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    for name in (*_MODULES, *ALIASES):
        class_name = ALIASES.get(name, name)
        KVConnectorFactory.register_connector(name, _MODULES[class_name], class_name)
