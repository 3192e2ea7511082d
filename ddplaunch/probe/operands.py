"""What a tensor holds, in two numbers, and what a parameter or a module is called. Both take their time."""

import gc
import math
import sys
from typing import Any

from ..protocol.nan_origin import Operand
from .fingerprints import readable
from .weights import live_modules


def measurable(value: Any) -> Any:
    """The tensor, or a DTensor's own shard, if it is of a type that can hold NaN and is safe to compute on."""
    tensor = readable(getattr(value, "_local_tensor", value)) if "torch" in type(value).__module__ else None
    return tensor if tensor is not None and tensor.is_floating_point() and tensor.element_size() > 1 else None


def operand_of(value: Any) -> Operand | None:
    if type(value) is float:
        return Operand([], "float", value, value)
    if (tensor := measurable(value)) is None:
        return None
    low, high = sys.modules["torch"].stack(tuple(tensor.detach().aminmax())).tolist()
    return Operand(
        list(tensor.shape), str(tensor.dtype).removeprefix("torch."), math.nan if math.isnan(high) else low, high
    )


def names_by_id() -> dict[int, str]:
    """Of all modules and parameters, each as the largest model that holds it calls it."""
    base, modules = sys.modules["torch"].nn.Module, live_modules()
    parts = {id(part) for module in modules for part in module._modules.values()}
    names: dict[int, str] = {}
    for root in (module for module in modules if id(module) not in parts):
        for name, part in (*base.named_modules(root), *base.named_parameters(root)):
            words = [word for word in name.split(".") if word not in ("_orig_mod", "_checkpoint_wrapped_module")]
            name = ".".join(words[1:] if words[:1] == ["module"] else words)
            names[id(part)] = max(name, names.get(id(part), ""), key=len)
    for each in (each for each in gc.get_objects() if type(each).__name__ == "FSDPParam"):
        # FSDP2 has two forms of a parameter, and its module holds only one at a time.
        forms = [
            id(form) for name in ("sharded_param", "_unsharded_param") if (form := vars(each).get(name)) is not None
        ]
        names |= {form: names[known] for form in forms for known in forms if known in names}
    for module in modules:
        names[id(module)] = names.get(id(module)) or type(module).__name__
    return names
