"""What tensor operations do with the batch. Names are the last part, without a trailing underscore."""

from __future__ import annotations

import re
from functools import cache

from codemods.index.gradients import is_distribution
from codemods.index.values import Const, Op, Value, key_of, options
from codemods.model.file_calls import PROBES
from codemods.model.wholes import is_array


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LENGTHS = (".size", ".numel", ".nelement", "builtins.len", "item")  # whole names; `item` is `x.shape[0]`
# The same numbers, so a mean stays a mean and a sum a sum.
NEUTRAL = _names(
    "item detach clone numpy tolist float int long bool byte type type_as Variable tensor as_tensor from_numpy "
    "array asarray astype FloatTensor LongTensor Tensor pos neg copy deepcopy"
)
ELEMENTWISE = _names(
    "+ - * / // % ** & | ^ ~ == != < <= > >= add sub mul div true_divide pow abs exp expm1 log log1p log2 log10 "
    "sqrt rsqrt square reciprocal sign floor ceil round clamp clip clamp_min clamp_max minimum maximum where lerp "
    "sin cos tan acos asin atan atan2 tanh sigmoid logsigmoid relu relu6 leaky_relu elu gelu silu softplus erf "
    "eq ne lt le gt ge logical_and logical_or logical_not isnan isinf isfinite nan_to_num masked_fill fill zero "
    "addcmul addcdiv angle bernoulli uniform normal expand_as view_as reshape_as"
)
# These work on each sample of their first argument, whatever else they are given.
PER_SAMPLE = _names(
    "linear embedding one_hot interpolate upsample upsample_bilinear upsample_nearest grid_sample affine_grid pad "
    "conv1d conv2d conv3d conv_transpose2d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d pixel_shuffle unfold layer_norm group_norm "
    "dropout dropout2d pairwise_distance cosine_similarity normalize"
)
PRODUCTS = _names("@ matmul mm bmm einsum")
# Where the axis is among the arguments, counting the tensor. The default is the whole tensor, or in `LAST_AXES`.
LAST_AXES = {
    **dict.fromkeys(_names("fft ifft rfft irfft diff"), (-1,)),
    **dict.fromkeys(_names("fft2 ifft2 rfft2 irfft2"), (-2, -1)),
}
ALONG_AXIS = {
    **dict.fromkeys(
        _names("softmax log_softmax cumsum cumprod sort argsort flip gather scatter scatter_add narrow"), 1
    ),
    **dict.fromkeys(_names("index_select index_fill unbind"), 1),
    **dict.fromkeys(_names("topk chunk split roll repeat_interleave take_along_dim") | LAST_AXES.keys(), 2),
}
REDUCING = {
    **dict.fromkeys(_names("sum mean max min amax amin argmax argmin prod std var logsumexp any all median"), 1),
    "norm": 2,
}
TUPLES = _names("max min median mode kthvalue sort topk chunk split unbind unique svd")
RESHAPING = _names("view reshape expand repeat resize")
FACTORIES = _names(
    "zeros ones empty full rand randn randint normal uniform new_zeros new_ones new_empty new_full new "
    "FloatTensor LongTensor Tensor"
)
LIKE = _names("zeros_like ones_like empty_like full_like rand_like randn_like randint_like")
# Questions about a tensor's type, which every rank answers alike.
STRUCTURAL = _names("isinstance hasattr is_tensor dim ndimension keys get_device is_floating_point is") | {"is not"}
SEARCHES = ("in", "not in")
STRUCTURAL_ATTRIBUTES = _names("device dtype ndim is_cuda is_xpu is_mps requires_grad")

# Losses that are the mean or sum of one term for each element or sample.
ELEMENT_LOSSES = _names(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div "
    "soft_margin_loss multilabel_soft_margin_loss multi_margin_loss poisson_nll_loss gaussian_nll_loss "
    "hinge_embedding_loss margin_ranking_loss cosine_embedding_loss triplet_margin_loss "
    "MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss KLDivLoss SoftMarginLoss "
    "MultiLabelSoftMarginLoss MultiMarginLoss PoissonNLLLoss GaussianNLLLoss HingeEmbeddingLoss MarginRankingLoss "
    "CosineEmbeddingLoss TripletMarginLoss"
)
BROADCASTING_LOSSES = _names("mse_loss l1_loss smooth_l1_loss huber_loss MSELoss L1Loss SmoothL1Loss HuberLoss")
CLASS_LOSSES = _names("cross_entropy nll_loss CrossEntropyLoss NLLLoss NLLLoss2d")
LOOKS_ACROSS_SAMPLES = re.compile(
    r"torch\.nn\.(\w*BatchNorm\w*|\w+Loss|RNN|LSTM|GRU|Transformer\w*|MultiheadAttention|EmbeddingBag)$"
)

_TENSOR_PACKAGES = {""} | _names(
    "torch torch.nn.functional torch.autograd torch.cuda torch.linalg torch.fft numpy numpy.random builtins copy"
)
_TORCH_DRAWS = _names(
    "rand randn randint randperm normal bernoulli multinomial poisson rand_like randn_like randint_like binomial "
    "pca_lowrank svd_lowrank"
)
_DRAWING_METHODS = (
    *(".uniform_", ".normal_", ".bernoulli_", ".random_", ".exponential_", ".cauchy_", ".log_normal_", ".geometric_"),
    *(".multinomial", ".bernoulli", ".rsample", ".sample_n"),
)
RANDOM_INITS = tuple(
    f"torch.nn.init.{name}_"
    for name in (
        *("uniform", "normal", "trunc_normal", "orthogonal", "sparse"),
        *("xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal"),
    )
)
_NOT_DRAWS = _names("seed getstate setstate get_state set_state Random RandomState default_rng Generator SystemRandom")
GENERATORS = ("random.Random", "numpy.random.RandomState", "numpy.random.default_rng", "torch.Generator")
# With the clock go all other readings that differ from one process to the next.
_DRAWS_OF_A_TABLE = (".shuffle", ".train_test_split")  # Hugging Face's datasets take their seed from NumPy
_MEMORY = ("memory_allocated", "memory_reserved", "memory_cached")
# With all else that each process reads for itself: random names, its own identity, the state of its machine.
CLOCKS = (
    *("time.time", "time.strftime", "time.localtime", "time.gmtime", "time.ctime", "time.asctime"),
    *("time.perf_counter", "time.monotonic", "timeit.default_timer", "time.process_time"),
    *("time.time_ns", "time.perf_counter_ns", "time.monotonic_ns", "pandas.Timestamp.now", "arrow.now"),
    *("uuid.uuid1", "uuid.uuid4", "os.getpid", "os.urandom", "secrets.token_hex", "secrets.token_urlsafe"),
    *("socket.gethostname", "platform.node", "wandb.util.generate_id", "shortuuid.uuid"),
    *("coolname.generate_slug", "coolname.generate", "petname.generate", "randomname.get_name"),
    *(f"torch.cuda.{peak}{figure}" for peak in ("", "max_") for figure in _MEMORY),
    *("torch.cuda.mem_get_info", "psutil.virtual_memory", "psutil.disk_usage", "shutil.disk_usage"),
    *("datetime.datetime.now", "datetime.datetime.today", "datetime.datetime.utcnow", "datetime.date.today"),
)


def short_name(op: Op) -> str:
    """`sum` for `torch.sum`, `x.sum` and `numpy.sum`; '' for a function of any other library."""
    return _short(op.name)


def is_cast(value: Value) -> bool:
    """Whether it has the numbers of its first operand. The op `item` is `x[i]`, which only shares `.item`'s name."""
    return type(value) is Op and value.name != "item" and short_name(value) in NEUTRAL


@cache
def _short(name: str) -> str:
    package, dot, last = name.rpartition(".")
    if dot and package not in _TENSOR_PACKAGES:
        return ""
    return last if last.endswith("__") else last.removesuffix("_")


def is_structural(op: Op) -> bool:
    if op.name in SEARCHES:  # a key of the batch, unless it is a number or comes from a tensor
        sought = options(op.args[0])
        return not any(type(each.value) is int if type(each) is Const else _is_number(each) for each in sought)
    if op.name == "builtins.type":
        return True
    return short_name(op) in STRUCTURAL or (op.name == "attr" and key_of(op) in STRUCTURAL_ATTRIBUTES)


def _is_number(value: Value) -> bool:
    return type(value) is Op and (value.name == ".item" or short_name(value) in (*REDUCING, "int", "float"))


def is_ordinary(op: Op) -> bool:
    """Whether all ranks get one result from equal operands, and it is as exact as they are."""
    return _is_ordinary(op.name) and (op.name != "attr" or key_of(op) not in STRUCTURAL_ATTRIBUTES)


@cache
def _is_ordinary(name: str) -> bool:
    is_special = _short(name) in FACTORIES or _short(name) in STRUCTURAL or name in (*CLOCKS, *PROBES, *SEARCHES)
    return not is_special and name != "builtins.len" and generator_of(name) is None


def random_library(op: Op) -> str | None:
    """Whose global generator this op draws from: `torch`, `numpy` or `random`."""
    library = generator_of(op.name)
    if library is None or "generator" in op.kwargs or "random_state" in op.kwargs:
        return None
    if op.name == "torch.utils.data.random_split" and len(op.args) >= 3:
        return None
    if op.name in _DRAWS_OF_A_TABLE and ("seed" in op.kwargs or (op.name == ".shuffle" and len(op.args) > 1)):
        return None  # with an argument, `shuffle` has its seed, or belongs to a generator of the script's
    if op.name in RANDOM_INITS and not any(map(is_array, options(op.argument(0, "tensor")))):
        return None  # a layer's weight, which counts as drawn when the layer is made
    if op.name == ".sample" and is_distribution(op.args[0]):
        return "torch"
    return library


_DRAW_FROM_NUMPY = (
    *(f"sklearn.{part}" for part in _names("model_selection. cluster. mixture. datasets.make_ random_projection.")),
    *("sklearn.utils.shuffle", "sklearn.utils.resample", "scipy.cluster.vq.kmeans", "imblearn."),
)


def makes_estimator(op: Op) -> bool:
    """It counts as a draw in set-up. What it draws later is not in the object, so sending that would not help."""
    return op.name.startswith(_DRAW_FROM_NUMPY) and op.name.rpartition(".")[2][0].isupper()


@cache
def generator_of(name: str) -> str | None:
    package, _, last = name.rpartition(".")
    if package in ("random", "numpy.random") and last not in _NOT_DRAWS:
        return package.partition(".")[0]
    is_named = name in (*_DRAWING_METHODS, *RANDOM_INITS, "torch.utils.data.random_split")
    if is_named or (package == "torch" and last in _TORCH_DRAWS):
        return "torch"
    is_numpy = name in (".sample", *_DRAWS_OF_A_TABLE) or last == "rvs" or name.startswith(_DRAW_FROM_NUMPY)
    return "numpy" if is_numpy else None
