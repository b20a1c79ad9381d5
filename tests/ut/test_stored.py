"""A stored result is used again only while everything that decides it stays the same."""

import pytest

from tests import stored as storage


@pytest.fixture
def project(tmp_path, monkeypatch):
    sources = {
        "maker.py": "def make():\n    from parts.first import value\n",
        "parts/first.py": "import parts.second\nfrom families import find\n",
        "parts/second.py": "",
        "parts/unrelated.py": "",
        "families/__init__.py": "",
        "families/found_by_listing.py": "",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(storage, "ROOT", tmp_path)
    monkeypatch.setattr(storage, "CACHE_DIR", tmp_path / "cache")
    return tmp_path


def is_made_anew(inputs=()):
    storage._digest_of_code.cache_clear()  # as in a new process
    made = []
    product = storage.stored("texts", "maker", inputs, lambda to: made.append(to.write_text("x")))
    assert product.read_text() == "x"
    return bool(made)


@pytest.mark.parametrize(
    ("file", "matters"),
    [
        ("maker.py", True),
        ("parts/second.py", True),
        ("families/found_by_listing.py", True),
        ("parts/unrelated.py", False),
    ],
)
def test_a_change_to_any_imported_source_makes_it_anew(project, file, matters):
    assert (is_made_anew(), is_made_anew()) == (True, False)
    (project / file).write_text((project / file).read_text() + "changed = True\n")
    assert is_made_anew() == matters


def test_other_inputs_or_libraries_make_it_anew(project, monkeypatch):
    assert (is_made_anew([1]), is_made_anew([2]), is_made_anew([1])) == (True, True, False)
    monkeypatch.setattr(storage.metadata, "version", lambda name: "another")
    assert is_made_anew([1])


def test_a_write_that_is_interrupted_stores_nothing(project):
    def half(path):
        path.write_text("half")
        raise TimeoutError

    with pytest.raises(TimeoutError):
        storage.stored("texts", "maker", (), half)
    assert is_made_anew()


def test_a_folder_is_known_by_its_bytes_and_not_by_its_place(tmp_path):
    for name, content in zip("abc", (b"12", b"12", b"13"), strict=True):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_bytes(content)
    first, same, other = (storage.digest_of_folder(tmp_path / name) for name in "abc")
    assert first == same != other
