"""What tests/launcher/driver.c is given, and what is raised, when Triton's launcher is called. It needs no torch."""

import ctypes
import math
import random
import re
import sys
from types import SimpleNamespace

import gpuguard  # noqa: F401  # isort: skip
import triton
import triton.language as tl

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
NVIDIA = SimpleNamespace(**triton.backends.backends["nvidia"].driver.__init__.__globals__)
SCRATCH_POINTERS = (RELEASE >= (3, 3)) + (RELEASE >= (3, 5))
CARD, PINNED, HOST, STREAM = 0x7E_0000_0100, 1 << 40, 0x1000, 0x9_0000_0020
INTEGERS = [f"{sign}{bits}" for sign in "iu" for bits in (1, 8, 16, 32, 64)]
FLOATS = ["fp16", "bf16", "fp32", "f32", "fp64"]


def tensor(address):
    return SimpleNamespace(data_ptr=lambda: address)


def size_of(kind):
    """As the kernel reads it; before 3.4 Triton passes every narrow float as 32 bits."""
    if kind in ("fp16", "bf16") and RELEASE < (3, 4):
        return 4
    return 8 if kind[0] == "*" else 128 if kind == "nvTmaDesc" else max(1, int(re.sub(r"\D", "", kind)) // 8)


def flat(kinds):
    return [leaf for kind in kinds for leaf in (flat(kind) if isinstance(kind, tuple) else [kind])]


class Transcript(dict):
    def __init__(self, library):
        self.driver = ctypes.CDLL(library)
        self.utils = NVIDIA.CudaUtils()
        triton.runtime.driver.set_active(SimpleNamespace(utils=self.utils))
        self.functions = iter(range(0x7_0000_0000, 0x8_0000_0000, 16))

    def note(self, name, function, *args):
        if sys.platform == "win32":  # up to 3.6 triton-windows takes a stale error for a failure
            ctypes.windll.kernel32.SetLastError(0)
        try:
            result = repr(function(*args))
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        notes = ctypes.create_string_buffer(1 << 16)
        self.driver.take_notes(notes)
        assert name not in self
        self[name] = [result, notes.value.decode()]

    def kernel(self, kinds, constants=(), passed=None, clusters=1, shared=512, **metadata):
        """A function that launches as a compiled kernel does. `passed` is the kinds that the driver gets."""
        source = SimpleNamespace(signature=dict(enumerate(kinds)), constants=dict.fromkeys(constants, 1))
        usual = dict.fromkeys(
            ["global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"], 0
        )
        usual |= {"global_scratch_align": 128, "profile_scratch_align": 128, "instrumentation_mode": ""}
        shape = (clusters, 1, 1) if clusters != 4 else (1, 2, 2)
        launcher = NVIDIA.CudaLauncher(
            source, SimpleNamespace(**usual | metadata, num_ctas=clusters, cluster_dims=shape)
        )
        packed, function = (4, clusters, shared, *(shape if RELEASE < (3, 6) else ())), next(self.functions)
        passed = passed or [kind for at, kind in enumerate(flat(kinds)) if kind != "constexpr" and at not in constants]
        sizes = bytes(map(size_of, [*passed, *["*i8"] * SCRATCH_POINTERS]))

        def launch(*args, grid=(5, 6, 7), stream=STREAM, hooks=(None, None)):
            self.driver.expect_sizes(sizes)
            launcher(*grid, stream, function, packed, "about", *hooks, *args)

        return launch

    def twice(self, name, launch, *args, **options):
        """The first launch of a kernel and the later ones take different ways."""
        for turn in ("first", "again"):
            self.note(f"{name}, {turn}", lambda: launch(*args, **options))


def scalars(transcript):
    kinds, rng = [*INTEGERS, *FLOATS], random.Random(0)
    launch = transcript.kernel(kinds)

    def valid(kind):
        if kind in FLOATS:
            return rng.choice([rng.uniform(-6e4, 6e4), rng.random() * 1e-6, -0.0, 3, math.inf, math.nan, 1.00390624])
        bits = int(kind[1:])
        least, most = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if kind[0] == "i" else (0, 2**bits - 1)
        least = 0 if kind == "i8" else least  # up to 3.6 Triton refuses a negative one
        return rng.random() < 0.5 if bits == 1 else rng.choice([least, most, rng.randint(least, most)])

    for turn in range(30):
        transcript.note(f"scalars {turn}", launch, *map(valid, kinds))
    for at, kind in enumerate(kinds):
        odd = [-1, 2**8, 2**16, 2**31, 2**32, 2**63, 2**64, 1.5] if kind in INTEGERS else [1e39, -1e300, 10**400]
        for value in [*odd, None, "1"]:
            if kind[-1] == "1" and isinstance(value, int):
                continue  # a kernel reads one bit of it
            if kind == "fp16" and isinstance(value, float) and (3, 4) <= RELEASE < (3, 7):
                continue  # Triton raises the same error, but launches first
            transcript.note(f"{kind} of {value!r:.24}", launch, *[0] * at, value, *[0] * (len(kinds) - at - 1))


def pointers_and_grids(transcript):
    launch = transcript.kernel(["*fp32", "i32", "*i8"])
    given = {"card": tensor(CARD), "pinned": tensor(PINNED), "host": tensor(HOST), "empty": tensor(0), "none": None}
    given |= {"address": CARD, "text": "x", "float address": tensor(1.5)}
    for name, pointer in given.items():
        transcript.twice(f"pointer: {name}", launch, tensor(CARD + 16), 3, pointer)
    arguments = tensor(CARD), 3, None
    for grid in [
        (1, 1, 1),
        (2**31 - 1, 1, 1),
        (0, 1, 1),
        (3, 1, 0),
        (-1, 1, 1),
        (1, 70000, 1),
        (2**31, 1, 1),
        (2.0, 1, 1),
    ]:
        transcript.twice(f"grid {grid}", launch, *arguments, grid=grid)
    transcript.twice("an empty grid with a host tensor", launch, tensor(HOST), 3, None, grid=(0, 1, 1))
    for stream in (0, 2**63 + 8, None):
        transcript.twice(f"stream {stream}", launch, *arguments, stream=stream)
    transcript.twice("too many arguments", launch, *arguments, 4)
    if RELEASE < (3, 7):  # later ones read past the end
        transcript.twice("too few arguments", launch, *arguments[:2])
    if RELEASE >= (3, 2):
        for name, first in (("tensor", tensor(CARD)), ("address", CARD)):
            transcript.driver.cuCtxSetCurrent(None)
            transcript.twice(f"no context, {name}", launch, first, 3, None)

    def hook(name, error=None):
        def call(about):
            transcript.note(f"{name} {len(transcript)}", lambda: about)
            if error:
                raise error

        return call

    transcript.twice("hooks", launch, *arguments, hooks=(hook("enter"), hook("exit")))
    transcript.twice("hooks, no grid", launch, *arguments, hooks=(hook("enter"), hook("exit")), grid=(0, 1, 1))
    transcript.twice("hooks, bad pointer", launch, tensor(HOST), 3, None, hooks=(hook("enter"), hook("exit")))
    transcript.twice("failing enter", launch, *arguments, hooks=(hook("enter", KeyError(1)), hook("exit")))
    transcript.twice("failing exit", launch, *arguments, hooks=(None, hook("exit", KeyError(2))))
    if RELEASE >= (3, 5):
        chain = triton.knobs.HookChain()
        transcript.twice("an empty chain", launch, *arguments, hooks=(chain, chain))
        chain.add(hook("chained"))
        transcript.twice("a chain", launch, *arguments, hooks=(chain, chain))


def configurations(transcript):
    def allocate(size, alignment, stream):
        return tensor(CARD + size)

    options = [{"clusters": 2}, {"clusters": 4}, {"clusters": 16}, {"shared": 300_000}, {"launch_pdl": True}]
    options += [{"launch_cooperative_grid": True}, {"launch_cooperative_grid": True, "launch_pdl": True, "clusters": 2}]
    if RELEASE >= (3, 3):
        triton.set_allocator(allocate)
        options += [{"global_scratch_size": 256, "clusters": 2}]
    if RELEASE >= (3, 5):
        triton.runtime._allocation.set_profile_allocator(allocate)
        options += [{"global_scratch_size": 256, "profile_scratch_size": 64}]
    for each in options:
        transcript.twice(str(each), transcript.kernel(["*fp32", "i32", "*i8"], **each), tensor(CARD), 3, None)


def constants_and_tuples(transcript):
    if RELEASE < (3, 3):
        transcript.twice("constants", transcript.kernel(["i32", "*i8", "i64"], constants=[0, 1]), 1, None, -(2**40))
        transcript.twice("only constants", transcript.kernel(["i32"], constants=[0]), 1)
        return
    launch = transcript.kernel(["constexpr", ("*fp32", ("i64", "constexpr"), ()), ("fp32",), "constexpr"])
    transcript.twice("tuples", launch, "a", (tensor(CARD), (-5, None), ()), [0.1], 64)
    transcript.twice("a host tensor in a tuple", launch, "a", (tensor(HOST), (-5, None), ()), (0.1,), 64)
    transcript.twice("the last constant left out", launch, "a", (tensor(CARD), (-5, None), ()), (0.1,))
    if RELEASE < (3, 7):
        transcript.twice("a short tuple", launch, "a", (tensor(CARD), (-5,), ()), (0.1,), 64)


def descriptors(transcript):
    utils, memory = transcript.utils, ctypes.create_string_buffer(256)
    start = -ctypes.addressof(memory) % 64
    address = ctypes.addressof(memory) + start
    target = memoryview(memory).cast("B")[start:] if RELEASE < (3, 2) else address

    def filled(fill, *args):
        fill(*args)
        if RELEASE < (3, 2):  # its C gives away a reference to None that it does not own
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(None))
        return memory.raw[start : start + 128].hex()

    if RELEASE < (3, 4):
        transcript.note("1d", filled, utils.fill_1d_tma_descriptor, CARD, 2**33, 64, 2, target)
        for columns, size in [(32, 1), (32, 2), (32, 4), (256, 2)]:
            fill = utils.fill_2d_tma_descriptor
            transcript.note(f"2d {columns} {size}", filled, fill, CARD, 300, 512, 16, columns, size, target)
    elif RELEASE < (3, 5):
        for shape, strides in [([99], [1]), ([3, 40, 64], [2**33, 128, 1]), ([3, 4], [1])]:
            arguments = address, CARD, 3, 2, 6, [8] * len(shape), shape, strides
            transcript.note(f"map of {shape}", filled, utils.fill_tma_descriptor, *arguments)
    if RELEASE >= (3, 2):
        launch = transcript.kernel(["i8", "nvTmaDesc", "i32"])
        transcript.twice("no descriptor", launch, 1, 5, 2)
    if (3, 2) <= RELEASE < (3, 5):
        for name, at in {"whole": address, "null": 0, "misaligned": address + 8, "text": ""}.items():
            transcript.twice(f"descriptor: {name}", launch, 1, SimpleNamespace(tma_desc_cpu_ptr=lambda at=at: at), 2)
    if RELEASE >= (3, 5):
        host_descriptors(transcript)


def host_descriptors(transcript):
    def descriptor(shape, strides, padding="zero", address=CARD, **more):
        base = tensor(address)
        return SimpleNamespace(
            base=base, shape=shape, strides=strides, padding=padding, round_f32_to_tf32=False, **more
        )

    meta = {"swizzle": 3, "elem_size": 2, "elem_type": 6, "block_size": [16, 64], "fp4_padded": False}
    kinds, sizes = ["tensordesc<fp16[16, 64]>", "i32"], ["i32", "i32", "i64", "i64", "i32"]
    mapped = transcript.kernel(kinds, passed=["nvTmaDesc", *sizes], tensordesc_meta=[meta])
    for version in (13010, 13020):
        transcript.driver.pose_as(version)
        for rows in (40, 4000, 2**23 + 9):
            transcript.twice(f"{rows} rows, driver {version}", mapped, descriptor([rows, 64], [128, 1], "nan"), 7)
    transcript.twice("a misaligned base", mapped, descriptor([40, 64], [128, 1], address=CARD + 2), 7)
    flags = ["i1"] * (1 + (RELEASE >= (3, 7)))
    decomposed = transcript.kernel(kinds, passed=["*fp16", *["i64"] * 4, *flags, *sizes])
    transcript.twice("a descriptor before sm_90", decomposed, descriptor([40, 64], [128, 1], "nan"), 7)
    if RELEASE >= (3, 8):
        kinds, passed = ["tensordesc_im2col<fp16[16, 64],input_rank=4>"], ["nvTmaDesc", *["i32"] * 4, *["i64"] * 4]
        launch = transcript.kernel(kinds, passed=passed, tensordesc_meta=[meta | {"is_im2col": True}])
        box = {"pixel_box_lower_corner": [-1, -2], "pixel_box_upper_corner": [0, -3], "element_strides": [1, 2, 3, 1]}
        transcript.twice("im2col", launch, descriptor([2, 8, 9, 64], [4608, 576, 64, 1], **box))


def utilities(transcript):
    utils = transcript.utils
    for version in (13010, 13020):
        transcript.driver.pose_as(version)
        for shared in (49152, 49153):
            transcript.driver.cuCtxSetCurrent(None)
            transcript.note(f"load {shared}, driver {version}", utils.load_binary, "add", b"image\0rest", shared, 1)
    transcript.note("load a bad image", utils.load_binary, "add", b"?", 0, 0)
    cluster = (2,) if RELEASE >= (3, 6) else (2, 3, 4)
    calls = [("get_device_properties", 0), ("get_device_properties", 1), ("get_device_capability", 1)]
    calls += [("cuOccupancyMaxActiveClusters", STREAM, 512, *cluster), ("unload_module", STREAM)]
    calls += [("set_printf_fifo_size", size) for size in (-1, 1 << 20, 1 << 22)]
    calls += [("set_current_device", 1), ("get_current_device",), ("get_default_stream", 0)]
    calls += [("is_stream_capturing", 0), ("is_stream_capturing", STREAM)]
    for name, *args in calls:
        if hasattr(utils, name):
            transcript.note(f"{name}{args}", getattr(utils, name), *args)


@triton.jit
def scale(target, factor, BLOCK: tl.constexpr):
    tl.store(target + tl.arange(0, BLOCK), factor)


def a_compiled_kernel(transcript):
    """From 3.8 Triton can do without torch, and asks the driver for the card."""
    if RELEASE >= (3, 8):
        triton.runtime.driver.set_active(NVIDIA.CudaDriver())
        transcript.driver.expect_sizes(bytes([8, 4, 8, 8]))
        target = SimpleNamespace(data_ptr=lambda: CARD, dtype=tl.float32)
        transcript.twice("a compiled kernel", lambda: scale[(3,)](target, 0.5, BLOCK=32).name)
        assert transcript["a compiled kernel, again"][1].split()[-4:-2] == ["000100007e000000", "0000003f"]


def record(library):
    transcript = Transcript(library)
    for part in (utilities, scalars, pointers_and_grids, configurations, constants_and_tuples, descriptors):
        part(transcript)
    a_compiled_kernel(transcript)
    assert "torch" not in sys.modules
    return transcript
