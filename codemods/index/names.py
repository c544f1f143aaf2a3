"""The library names that decide how a value is followed, and their many spellings."""

from __future__ import annotations

import re
from functools import cache

# Never looked for in the project, even where it carries a copy.
KNOWN_LIBRARIES = frozenset({"torch", "torchvision", "apex", "numpy", "tqdm", "horovod"})

DATA_PARALLEL = "torch.nn.DataParallel"
FUNCTIONAL_PARALLEL = "torch.nn.parallel.data_parallel"
DDP = "torch.nn.parallel.DistributedDataParallel"
APEX_DDP = "apex.parallel.DistributedDataParallel"
OUR_BASES = {"helper.WholeBatchDDP": DDP, "helper.WholeBatchReplica": "helper.Replica"}
OUR_WRAPPERS = ("helper.Replica", *OUR_BASES)
WRAPPERS = frozenset({DATA_PARALLEL, DDP, APEX_DDP, *OUR_WRAPPERS})
LOADER = "torch.utils.data.DataLoader"
DISTRIBUTED_SAMPLER = "torch.utils.data.DistributedSampler"
MODULE = "torch.nn.Module"
SEQUENTIAL = "torch.nn.Sequential"
MODULE_LISTS = frozenset({SEQUENTIAL, "torch.nn.ModuleList", "torch.nn.ParameterList"})
MODULE_DICTS = frozenset({"torch.nn.ModuleDict", "torch.nn.ParameterDict"})
HOLDS_LAYERS = MODULE_LISTS | MODULE_DICTS
READS = frozenset({"attr", "item", "builtins.getattr", ".get"})  # ops that take a part by its name or key
INIT_GROUP = "torch.distributed.init_process_group"
SPAWNS = ("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes")
WORKERS = ("multiprocessing.Process", "torch.multiprocessing.Process", "threading.Thread")
POOL_MAPS = (".map", ".imap", ".imap_unordered", ".map_async")
STOPS = ("sys.exit", "builtins.exit", "builtins.quit", "os._exit")
DEVICE_COUNT = "torch.cuda.device_count"
GRADIENT = ("grad", "_grad")  # a tensor's attribute
PROGRESS_BARS = ("tqdm.tqdm", "tqdm.trange")
# Loggers that keep a record of the run, which the script can ask for.
TRACKERS = (
    *("comet_ml.Experiment", "comet_ml.OfflineExperiment", "comet_ml.ExistingExperiment", "mlflow.start_run"),
    *("neptune.init_run", "neptune.new.init", "neptune.new.init_run", "aim.Run", "dvclive.Live"),
)
WANDB_FILES = tuple(f"{run}.{name}" for run in ("wandb", "wandb.run", "") for name in ("use_artifact", "restore"))
RUNS_WITH_A_MODE = ("wandb.init", "swanlab.init")  # with `mode="disabled"` they keep their settings, and log nothing
RECORDS = frozenset({*TRACKERS, *WANDB_FILES, *RUNS_WITH_A_MODE, "mlflow.active_run"})
WANDB_FACTS = ("dir", "name", "id", "path", "url", "entity", "resumed", "step", "starting_step", "start_time")

# Methods that give back the same module, or the same numbers on another device or in another type.
MOVES = frozenset({".to", ".cuda", ".cpu"})
SAME_VALUE_METHODS = MOVES | {
    *(".train", ".eval", ".half", ".float", ".double", ".bfloat16", ".contiguous", ".pin_memory"),
    *(".apply", ".requires_grad_", ".share_memory"),
}
SAME_MODULE_METHODS = (".type", ".to_empty")  # of a tensor, these give other numbers
# Functions that give back their first argument, as far as we care.
SAME_VALUE_FUNCTIONS = frozenset(
    {
        "helper.with_shared_buffers",
        "helper.without_graphs",
        "helper.with_mean_gradients",
        "weakref.proxy",
        "torch.compile",
        "torch.jit.script",
        "torch.nn.SyncBatchNorm.convert_sync_batchnorm",
        "torch.nn.utils.spectral_norm",
        "torch.nn.utils.weight_norm",
        "torch.nn.utils.parametrizations.spectral_norm",
        "torch.nn.utils.parametrizations.weight_norm",
        "apex.parallel.convert_syncbn_model",
        "apex.fp16_utils.network_to_half",
        "helper.main_only",
        "helper.once_for_all",
        "helper.native_sync_batchnorm",
    }
)

_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^torch\.nn\.parallel(\.data_parallel)?\.DataParallel\b", DATA_PARALLEL),
        (r"^torch\.nn\.parallel\.data_parallel\.data_parallel$", FUNCTIONAL_PARALLEL),
        (r"^torch\.nn\.parallel\.distributed\.", "torch.nn.parallel."),
        (r"^torch\.nn\.modules(\.[a-z]\w*)?\.(?=[A-Z_])", "torch.nn."),
        (r"^torch\.nn\.parameter\.", "torch.nn."),
        (r"^torch\.Tensor\.backward$", "torch.autograd.backward"),
        (r"^torch\.nn\.utils\.clip_grad\.", "torch.nn.utils."),
        (r"^torch\.utils\.data\.(dataloader|dataset|sampler|distributed)\.", "torch.utils.data."),
        (r"^torch\.optim\.(?!lr_scheduler|swa_utils)[a-z]\w*\.(?=[A-Z])", "torch.optim."),
        (r"^torch\.(cuda\.)?amp\.(grad_scaler|autocast_mode)\.", r"torch.\1amp."),
        (r"^torch\.distributed\.distributed_c10d\.", "torch.distributed."),
        (r"^torch\.utils\.tensorboard\.writer\.", "torch.utils.tensorboard."),
        (r"^apex\.(parallel|optimizers|normalization|fp16_utils)\.[a-z]\w*\.(?=[A-Z])", r"apex.\1."),
        (r"^apex\.parallel\.LARC\.LARC$", "apex.parallel.LARC"),
        (r"^tqdm\.(auto|autonotebook|notebook|std)\.", "tqdm."),
        (r"^six\.moves\.(?=urllib\.|cPickle\b)", ""),
        (r"^(six\.moves|past\.builtins|future\.builtins)\.x?(range|zip|map|filter|input)$", r"builtins.\2"),
        (r"^six\.moves\.zip_longest$", "itertools.zip_longest"),
        (r"^urllib\.urlretrieve$", "urllib.request.urlretrieve"),
        (r"^torch\.serialization\.(?=(save|load)$)", "torch."),
        (r"^(pylab|matplotlib\.pylab|matplotlib\.image)\.", "matplotlib.pyplot."),
        (r"^imageio\.v[23]\.", "imageio."),
        (r"^sklearn\.externals\.", ""),
        (r"^(pickle5|cPickle|_pickle)\b", "pickle"),
    )
]

# What `from library import *` gives, where that matters.
STAR_NAMES = {
    "apex": ("amp", "parallel", "optimizers", "normalization", "fp16_utils"),
    "apex.amp": ("initialize", "scale_loss", "master_params", "state_dict", "load_state_dict"),
    "apex.parallel": ("DistributedDataParallel", "SyncBatchNorm", "convert_syncbn_model", "Reducer"),
    "apex.fp16_utils": (
        *("FP16_Optimizer", "FP16Model", "network_to_half", "prep_param_lists", "to_python_float", "tofp16"),
        *("model_grads_to_master_grads", "master_params_to_model_params", "BN_convert_float", "convert_network"),
    ),
    "os.path": ("join", "exists", "isdir", "isfile"),
    "tqdm": ("tqdm", "trange"),
    "time": ("time", "strftime", "localtime", "ctime", "perf_counter"),
    "datetime": ("datetime", "date"),
    "copy": ("copy", "deepcopy"),
    "glob": ("glob", "iglob"),
    "shutil": ("copy", "copy2", "copyfile", "copytree", "move", "rmtree"),
    "random": ("seed", "shuffle", "sample", "choice", "choices", "randint", "random", "uniform"),
    **dict.fromkeys(("pylab", "matplotlib.pyplot"), ("savefig", "imsave")),
    "torchvision.utils": ("save_image", "make_grid"),
    "torch.nn": ("DataParallel", "Module", "Parameter", "Sequential", "ModuleList"),
    "torch.utils.data": (
        *("DataLoader", "DistributedSampler", "random_split", "Dataset", "IterableDataset", "TensorDataset", "Subset"),
        *("Sampler", "RandomSampler", "SequentialSampler", "SubsetRandomSampler", "WeightedRandomSampler"),
        *("BatchSampler", "ConcatDataset"),
    ),
}


@cache
def canonical(name: str) -> str:
    for pattern, replacement in _SPELLINGS:
        name = pattern.sub(replacement, name)
    return name


@cache
def is_torch_module(name: str) -> bool:
    """Whether calling this library name builds an `nn.Module`."""
    package, _, last = name.rpartition(".")
    is_layer = package in ("torch.nn", "apex.normalization", "apex.parallel") and last.lstrip("_")[:1].isupper()
    return (is_layer and last != "Parameter") or name.startswith("torchvision.models.") or name in WRAPPERS
