"""Which of a file's tensors a LoRA changes, and the dtypes that those get."""

from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.io.gguf_table import GGUFTable
from gpuffn.io.lora import Pair
from gpuffn.io.matching import HEAD, Matching
from gpuffn.io.mix import target_format
from gpuffn.llm.plan import BasePlan, Plan
from gpuffn.models.lora import reordered_pairs


def changes_of(plan: BasePlan, table: GGUFTable) -> dict[str, Pair]:
    """Give what the LoRA adds to each tensor, by the tensor's name in the model and in a GGUF's order of rows."""
    if not isinstance(plan, Plan) or not plan.lora:
        return {}
    pairs = reordered_pairs(plan.lora.pairs, table.orders_for(plan.config))
    # A pair that adds nothing is no reason to round its matrix again, or to part it from one that it is tied to.
    return {f"{name}.weight": pair for name, pair in pairs.items() if pair.scale and pair.a.any() and pair.b.any()}


def parted_names(matching: Matching, changes: dict[str, Pair]) -> dict[str, str]:
    """Give the tied weights that need tensors of their own, each with its owner. A LoRA changes only one of the two."""
    return {name: owner for name, owner in matching.tied_names.items() if name in changes or owner in changes}


def merged_format(matching: Matching, name: str, columns: int) -> Format:
    """A changed matrix has new values, so the base's dtype is not kept even where it is the smaller one."""
    assert matching.quantize
    unchanged = matching.targets[matching.owner(name)]
    if unchanged.is_float:
        return unchanged
    return target_format(
        matching.quantize, FORMATS["f32"], name, columns, layers=matching.layers, is_head=name == HEAD, is_table=False
    )
