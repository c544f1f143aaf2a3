"""The type in which an operation runs under apex O1 and under CUDA autocast."""

from __future__ import annotations

import re
import sys

_ANY_SPELLING = r"(torch(\.nn\.functional|\.linalg)?)?\."


def _named(names: str, operators: str = "") -> re.Pattern[str]:
    return re.compile(rf"({operators}{'|' if operators else ''}{_ANY_SPELLING}({names}))$")


# Autocast runs these in float16. apex did not know them, and left them in the type of their arguments.
UNKNOWN_TO_APEX = re.compile(
    r"(torch\.(einsum|cov|corrcoef|chain_matmul|linalg\.(matmul|multi_dot|vecdot|pinv|matrix_power))"
    r"|(torch)?\.(matrix_power|pinverse)|torch\.nn\.functional\.(affine_grid|scaled_dot_product_attention))$"
)
# Both run these in float16.
PRODUCT = _named(r"linear|bilinear|conv(_transpose)?\dd|matmul|b?mm|addb?mm|baddbmm|mv|addmv|addr|prelu", "@")
PRODUCT_LAYER = re.compile(r"torch\.nn\.(Lazy)?(Linear|Conv\w+|(RNN|LSTM|GRU)(Cell)?|MultiheadAttention)$")
# apex gave the arguments the type of the receiver. Autocast does nothing, and torch refuses two types.
PRODUCTS_IN_PLACE = (".addmm_", ".addmv_", ".addbmm_", ".baddbmm_")
# apex ran these in float32, and autocast does not. In float16, a variance overflows early and loses its epsilon.
SPREADS = (".var", ".std", "torch.var", "torch.std")
# Given float16, these need autocast: to run in float32, or to take two types.
WIDENS = _named(
    r"(log_)?softm(ax|in)|softplus|\w*cross_entropy\w*|\w+_loss|kl_div|cosine_similarity|exp|expm1|log(2|10|1p)?"
    r"|logsumexp|pow|rsqrt|reciprocal|(cum)?(sum|prod)|(re)?norm|normalize|c?dist|(layer|group|local_response)_norm"
    r"|interpolate|grid_sample|acos|asin|cosh|sinh|tan|erfinv|dot|cross",
    r"\*\*",
)
WIDENING_LAYER = re.compile(r"torch\.nn\.(LayerNorm|GroupNorm|(Log)?Softm(ax|in)|Softplus|Embedding|GELU|Upsample)$")
# Given float16, these may give float16, and are sure to give floating point.
KEEPS_TYPE = _named(
    r"(view(_as)?|reshape(_as)?|(un)?flatten|(un)?squeeze|permute|transpose|movedim|t|expand(_as)?|repeat(_interleave)?"
    r"|tile|chunk|split|unbind|narrow|select|flip|roll|diag(onal)?|tri[ul]|(con)?cat|[hv]?stack|clone|detach|mean|abs|neg"
    r"|sign|sqrt|sin|cos|erf|round|floor|ceil|clamp(_min|_max)?|clip|sigmoid|logsigmoid|(hard)?tanh|\w*[rei]lu|relu6|mish"
    r"|dropout\w*|\w*pool\dd|pad|(un)?fold|pixel_shuffle|interpolate|grid_sample|gather|index_select|masked_(fill|select)"
    r"|where|nan_to_num|a?(max|min)(imum)?|median|kthvalue|topk|sort|add|sub|mul|div|lerp|dot|cross)_?",
    r"[-+*/]|neg|item|output|each|setitem|builtins\.abs|einops\.(rearrange|repeat|reduce)",
)
# Given float16, these give another type, or no tensor. All else of torch's may keep it.
OTHER_TYPE = _named(
    r"arg\w+|eq|ne|[lg][te]|equal|allclose|is\w+|logical_\w+|all|any|\w*nonzero|multinomial|bucketize|one_hot|std|var"
    r"|long|int|short|byte|bool|item|tolist|numpy|size|n?dim\w*|numel|nelement|get_device|backward|save"
)
# These take no tensors on a GPU, or only move and arrange them.
NO_ARITHMETIC = {
    *sys.stdlib_module_names,
    *("torch", "torchvision", "apex", "einops", "numpy", "scipy", "sklearn", "skimage", "pandas", "matplotlib"),
    *("cv2", "PIL", "tqdm", "wandb", "tensorboardX", "visdom", "horovod", "helper"),
}
# These give values and then indices.
RANKS = _named(r"max|min|median|kthvalue|topk|sort")
