"""torch's own operator samples on borrowed kernels, against the CPU. Half precision is judged against float64."""

import random
import re
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map

import gpuguard  # noqa: F401

HALF = {torch.float16: 0.01, torch.bfloat16: 0.06}  # relative errors, for composites that round at several steps
# Their results are unspecified or random, or their samples are not for a device.
NOT_COMPARABLE = re.compile(
    r".*(empty|rand|dropout|jiterator|resize|unpool|_attention_forward|_scaled_mm|lowrank).*|item|to|tensor_split"
    r"|(log_)?normal.*|uniform|bernoulli|multinomial|cauchy|exponential|geometric|nn.functional.(rrelu|fractional.*)"
    r"|nn.functional.(multi_head_attention_forward|scaled_dot_product_attention)|linalg.lstsq.*"
)
# In half precision these step, or round an intermediate result, so that float64 does not say what a card gives.
NOT_SMOOTH = re.compile(r"remainder|__rmod__|nn.functional.(soft_margin|hinge_embedding)_loss")


def tensors_in(value):
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def placed(arguments, device, half=None):
    """A copy in which views keep their strides and share what they shared. `half` is changed to float64."""
    storages = {}

    def place(value):
        if isinstance(value, torch.Tensor):
            dtype = torch.float64 if value.dtype == half else value.dtype
            if value.layout != torch.strided or value.is_conj() or value.is_neg():
                return value.detach().clone().to(device, dtype).requires_grad_(value.requires_grad)
            key = value.untyped_storage()._cdata, dtype
            if key not in storages:
                whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
                storages[key] = whole.to(dtype, copy=True).to(device)
            view = storages[key].as_strided(value.shape, value.stride(), value.storage_offset())
            return view.detach().requires_grad_(value.requires_grad)
        if isinstance(value, (str, torch.device)) and str(value) == "cpu":
            return device
        return torch.float64 if half and value is half else value

    return tree_map(place, arguments), storages


def observe(function, sample, device, half=None, *, into=None, differentiates=False):
    """The results, then all the memory of the arguments, then the gradients."""
    (first, args, kwargs), storages = placed((sample.input, sample.args, sample.kwargs), device, half)
    results = function(first, *args, **kwargs, **({} if into is None else {"out": into}))
    outputs = [t for t in tensors_in(results) if t.requires_grad and t.layout == torch.strided]
    if differentiates and outputs:
        slopes = [(torch.arange(t.numel()) % 3 + 1).view(t.shape).to(t.dtype).to(t.device) for t in outputs]
        torch.autograd.backward(outputs, slopes)
    gradients = [t.grad for t in tensors_in((first, args, kwargs)) if t.is_leaf and t.grad is not None]
    seen = (*tensors_in(results if into is None else into), *storages.values(), *gradients)
    return [t.detach().cpu().to_dense() for t in seen], results


def with_gaps(tensor):
    return tensor.new_zeros(*tensor.shape, 2)[..., 0]


def forms(op, sample, result):
    """Each way to call it: its name, the function, the sample, and what makes its `out` from a result."""
    plain = sample.transform(lambda value: value.detach() if isinstance(value, torch.Tensor) else value)
    yield "plain", op, sample, None
    if any(t.layout != torch.strided for t in tensors_in((sample.input, sample.args, result))):
        return
    if "strided" not in op.name:
        yield "gaps", op, plain.noncontiguous(), None
    if op.inplace_variant and getattr(result, "dtype", None) == getattr(sample.input, "dtype", None):
        yield "in place", op.inplace_variant, plain, None
    if op.supports_out and tensors_in(result):
        yield "resized out", op, plain, lambda tensor: tensor.new_empty(0)
        yield "out with gaps", op, plain, with_gaps


def difference(got, wanted, dtype):
    if len(got) != len(wanted):
        return f"{len(got)} tensors for {len(wanted)}"
    for position, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        tolerance = {"rtol": 1e-3, "atol": 1e-3}
        if dtype in HALF and (ours.is_floating_point() or ours.is_complex()):
            ours, theirs = ours.to(theirs.dtype), theirs.to(ours.dtype).to(theirs.dtype)  # the rounding may overflow
            scale = theirs.abs().nan_to_num(0, 0, 0).max().item() if theirs.numel() else 0
            tolerance = {"rtol": HALF[dtype], "atol": HALF[dtype] * max(scale, 1)}
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
        except AssertionError as error:
            return f"tensor {position}: {' '.join(str(error).split())[:160]}"
    return None


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error


def check_values(op, dtype, sample, tally):
    half = dtype if dtype in HALF else None
    if isinstance(attempt(observe, op, sample, "cpu", half), Exception):
        return
    if isinstance(first := attempt(observe, op, sample, "cuda"), Exception):
        yield f"raised {first!r:.200}"
        return
    result, same_type = first[1], attempt(observe, op, sample, "cpu")
    if not isinstance(same_type, Exception) and "_norm" not in op.name:  # a card keeps statistics in float32
        types = [[t.dtype for t in tensors_in(each)] for each in (result, same_type[1])]
        if types[0] != types[1]:
            yield f"gave {types[0]} for {types[1]}"
    for form, function, given, make_out in forms(op, sample, result):
        out = make_out and (make_out(result) if isinstance(result, torch.Tensor) else tuple(map(make_out, result)))
        if out is not None and isinstance(
            attempt(observe, op, given, "cpu", into=tree_map(_empty_on_host, out)), Exception
        ):
            continue
        wanted = attempt(observe, function, given, "cpu", half, differentiates=form == "plain")
        if isinstance(wanted, Exception):
            continue
        got = attempt(observe, function, given, "cuda", into=out, differentiates=form == "plain")
        tally[form] += 1
        if isinstance(got, Exception):
            yield f"{form}, raised {got!r:.200}"
        elif make_out is with_gaps and any(t._base[..., 1].cpu().ne(0).any() for t in tensors_in(out)):
            yield "wrote into the gaps"
        elif not (half and NOT_SMOOTH.fullmatch(op.name)) and (found := difference(got[0], wanted[0], dtype)):
            yield f"{form}, {found}"


def _empty_on_host(tensor):
    return torch.empty(0, dtype=tensor.dtype)


def check_refusal(op, samples, tally):
    """torch lists a type as unsupported when any sample fails in it."""
    for sample in samples:
        try:
            observe(op, sample, "cuda")
        except Exception:
            tally["refused types"] += 1
            return
    if samples:
        yield "accepted"


def check_errors(op, tally):
    for case in op.error_inputs("cuda") if op.error_inputs_func else ():
        sample = case.sample_input
        try:
            op(sample.input, *sample.args, **sample.kwargs)
        except (case.error_type, IndexError):  # the CPU raises that one where a card asserts
            tally["error inputs"] += 1
        except Exception as error:
            yield f"raised {type(error).__name__} for {case.error_regex!r}"
        else:
            yield f"accepted what should raise {case.error_regex!r}"


def check(op, type_names, count, tally):
    for dtype in (getattr(torch, name) for name in type_names):
        torch.manual_seed(0)
        is_supported = op.supports_dtype(dtype, "cuda")
        differentiates = is_supported and op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
        try:
            samples = list(
                op.sample_inputs("cpu", dtype, requires_grad=differentiates and dtype in (torch.float32, *HALF))
            )
        except Exception:
            continue
        if not is_supported:
            found = check_refusal(op, samples, tally) if op.supports_dtype(torch.float32, "cuda") else ()
        elif NOT_COMPARABLE.fullmatch(op.name):
            continue
        else:
            chosen = random.Random(op.name).sample(samples, min(count, len(samples)))
            found = [text for sample in chosen for text in check_values(op, dtype, sample, tally)]
        yield from (f"{dtype}: {text}" for text in found)
    yield from check_errors(op, tally)


def run(type_names, count):
    """Return how many calls of each kind were compared, and each operator's faults."""
    warnings.simplefilter("ignore")
    tally, faults = Counter(), {}
    for op in op_db:
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        if not name.startswith("jiterator") and (found := list(dict.fromkeys(check(op, type_names, count, tally)))):
            faults[name] = found
    return {"tally": tally, "faults": faults}
