import pytest

from parsp_mm import ParspError, register_adapter
from parsp_mm.adapters.llama import Llama
from parsp_mm.registry import Registry


class Mine: ...


@pytest.mark.parametrize("order", [(Mine, Llama), (Llama, Mine)])
def test_a_users_entry_wins_over_a_built_in_one_in_either_order(order):
    registry = Registry("thing")
    for entry in order:
        registry.register("llama")(entry)
    assert registry.get("llama") is Mine


def test_looking_up_a_name_never_runs_a_file(tmp_path):
    (tmp_path / "code.py").write_text("raise SystemExit")
    with pytest.raises(ParspError, match="unknown thing"):
        Registry("thing").get(f"{tmp_path / 'code.py'}:Mine")


def test_the_decorator_needs_a_name():
    with pytest.raises(ParspError, match="needs a name"):
        register_adapter(Mine)
