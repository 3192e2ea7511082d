"""`--cpu`: most CPUs multiply half-precision numbers many times slower than float32.

So a product is computed in float32 and then rounded, which is also what a GPU's tensor cores do.
"""

from typing import Any


def products(torch: Any) -> set[Any]:
    functional = torch.nn.functional
    names = ["linear", "scaled_dot_product_attention", "multi_head_attention_forward"]
    names += [f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3)]
    on_tensors = ("matmul", "mm", "bmm", "addmm", "baddbmm")
    return {
        *(getattr(functional, name) for name in names),
        *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in on_tensors),
        *(torch.Tensor.__matmul__, torch.einsum),
    }


def in_float32(torch: Any, function: Any, args: Any, options: dict[str, Any]) -> Any:
    def is_float(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    def widened(value: Any) -> Any:
        return value.float() if is_float(value) else value

    types = {operand.dtype for operand in (*args, *options.values()) if is_float(operand)}
    is_cast = torch.is_autocast_enabled("cpu")
    half = torch.get_autocast_dtype("cpu") if is_cast else next(iter(types), None)
    is_sound = types <= {torch.float16, torch.bfloat16, torch.float32} if is_cast else len(types) == 1
    if half not in (torch.float16, torch.bfloat16) or not (types and is_sound) or "out" in options:
        return function(*args, **options)  # this also raises for mixed types, as it would on a GPU
    torch.set_autocast_enabled("cpu", False)
    try:
        result = function(*map(widened, args), **{name: widened(value) for name, value in options.items()})
    finally:
        torch.set_autocast_enabled("cpu", is_cast)
    if isinstance(result, tuple):
        return tuple(output.to(half) if is_float(output) else output for output in result)
    return result.to(half)
