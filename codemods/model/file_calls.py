"""The library calls that touch files."""

from codemods.index.names import SPAWNS, TRACKERS

# The position and keyword of the path, counting a method's receiver.
WRITES = {
    **dict.fromkeys(("torch.save", "torch.jit.save", "joblib.dump"), (1, "f")),
    **dict.fromkeys(("torchvision.utils.save_image", "safetensors.torch.save_file"), (1, "fp")),
    "torch.onnx.export": (2, "f"),
    **dict.fromkeys(("shutil.copy", "shutil.copy2", "shutil.copyfile", "shutil.copytree", "shutil.move"), (1, "dst")),
    **dict.fromkeys(("os.rename", "os.replace", "os.symlink", "os.link"), (1, "dst")),
    **dict.fromkeys(("numpy.save", "numpy.savez", "numpy.savez_compressed", "numpy.savetxt"), (0, "file")),
    **dict.fromkeys(("cv2.imwrite", "imageio.imwrite", "imageio.imsave", "imageio.mimsave"), (0, "uri")),
    **dict.fromkeys(("scipy.io.savemat", "scipy.misc.imsave", "scipy.io.wavfile.write", "soundfile.write"), (0, "")),
    **dict.fromkeys(("skimage.io.imsave", "matplotlib.pyplot.savefig", "matplotlib.pyplot.imsave"), (0, "fname")),
    **dict.fromkeys((".save", ".savefig", ".to_csv", ".to_json", ".to_pickle", ".save_pretrained"), (1, "path_or_buf")),
    **dict.fromkeys((".to_json_file", ".save_vocabulary", ".rename", ".tofile"), (1, "")),
    **dict.fromkeys(
        (".write_text", ".write_bytes", ".touch", ".symlink_to", ".hardlink_to", ".unlink", "os.remove", "os.unlink"),
        (0, ""),
    ),
    **dict.fromkeys(("nibabel.save", "SimpleITK.WriteImage", "omegaconf.OmegaConf.save"), (1, "f")),
    **dict.fromkeys(("torchvision.io.write_png", "torchvision.io.write_jpeg", ".to_excel", ".to_parquet"), (1, "")),
    **dict.fromkeys(("torchvision.io.write_video", "torchaudio.save", "librosa.output.write_wav"), (0, "filename")),
    **dict.fromkeys(("imageio.mimwrite", "tifffile.imwrite", "tifffile.imsave", "skvideo.io.vwrite"), (0, "uri")),
    **dict.fromkeys(("nrrd.write", "hdf5storage.savemat", "mediapy.write_video", "mediapy.write_image"), (0, "")),
    **dict.fromkeys(("mmcv.imwrite", "onnx.save", "pandas.to_pickle", "faiss.write_index", "os.renames"), (1, "")),
    **dict.fromkeys((".to_filename", ".write_videofile", ".write_gif"), (1, "")),
    **dict.fromkeys((".to_hdf", ".to_feather", ".write_html", ".write_image", "mmcv.dump", "mmengine.dump"), (1, "")),
    **dict.fromkeys(("open3d.io.write_point_cloud", "open3d.io.write_triangle_mesh"), (0, "filename")),
    **dict.fromkeys(("scipy.sparse.save_npz", "scipy.io.mmwrite"), (0, "file")),
    **dict.fromkeys((".export_chrome_trace", ".push_to_hub"), (1, "")),
    "safetensors.torch.save_model": (1, "filename"),
    "shutil.make_archive": (0, "base_name"),
    ".replace": (1, "target"),
    **dict.fromkeys(("os.chmod", "os.utime", "os.truncate", "os.mknod", "os.mkfifo", ".chmod"), (0, "path")),
    "logging.config.dictConfig": (0, "config"),
}
# The calls above go by many keywords for their path, which also change from one release to the next.
PATH_KEYWORDS = ("f", "fp", "file", "fname", "filename", "file_name", "path", "uri", "save_directory", "excel_writer")
# These return a path or a count.
WRITES_WITH_RESULT = ("shutil.", ".rename", ".replace", ".write_text", ".write_bytes", ".save_vocabulary")
_FETCHING = ("download_url", "download_and_extract_archive", "download_file_from_google_drive", "extract_archive")
# Every rank goes on to use what these leave behind.
PREPARATIONS = {
    **dict.fromkeys(("shutil.rmtree", "os.rmdir", "os.removedirs", ".rmdir", "os.system"), (0, "path")),
    **dict.fromkeys(("distutils.dir_util.remove_tree", "send2trash.send2trash"), (0, "")),
    **dict.fromkeys(("distutils.dir_util.copy_tree", "shutil.unpack_archive"), (1, "extract_dir")),
    "gdown.download": (1, "output"),
    "wget.download": (1, "out"),
    **{f"torchvision.datasets.utils.{name}": (1, "root") for name in _FETCHING},
    **dict.fromkeys(("urllib.request.urlretrieve", "torch.hub.download_url_to_file", ".extractall"), (1, "")),
}
# One process ran these once. A program that has ranks already may mean each to run them.
COMMANDS = ("subprocess.run", "subprocess.call", "subprocess.check_call", "subprocess.Popen")
UNSENDABLE = ("subprocess.Popen", *SPAWNS)  # these give a process
SHELLS = (*COMMANDS, "subprocess.check_output", "os.system", "os.popen")
COMPRESSED = ("gzip.open", "bz2.open", "lzma.open")
OPENS = ("builtins.open", "io.open", "codecs.open", ".open", "os.open", *COMPRESSED)
# The null device has no contents and no name, and refuses to be synchronised or cut.
NEED_A_REAL_FILE = ("fsync", "fdatasync", "truncate", "ftruncate")
TEMPORARY = tuple(
    f"tempfile.{name}" for name in ("mkdtemp", "mkstemp", "TemporaryDirectory", "TemporaryFile", "NamedTemporaryFile")
)
# The null device cannot stand in for these. Each has the position and keyword of its mode, and that one's default.
STORES = {
    **dict.fromkeys(("zipfile.ZipFile", "tarfile.open", "h5py.File"), (1, "mode", "r")),
    **dict.fromkeys(("cv2.VideoWriter", "imageio.get_writer", "pandas.ExcelWriter"), (None, "", "w")),
    **dict.fromkeys(("xlsxwriter.Workbook", "matplotlib.backends.backend_pdf.PdfPages"), (None, "", "w")),
    "numpy.memmap": (2, "mode", "r+"),
    "numpy.lib.format.open_memmap": (1, "mode", "r+"),
    "shelve.open": (1, "flag", "c"),
    **dict.fromkeys(("dbm.open", "dbm.gnu.open", "dbm.ndbm.open"), (1, "flag", "r")),
    "dbm.dumb.open": (1, "flag", "c"),
}
# These would rename the null device.
ROTATING_LOGS = (
    "logging.handlers.RotatingFileHandler",
    "logging.handlers.TimedRotatingFileHandler",
    "loguru.logger.add",
)
OPENS_LOGS = ("logging.config.fileConfig",)  # those that a file of settings names
LOG_FILES = ("logging.FileHandler", "logging.basicConfig", *ROTATING_LOGS)
FOLDERS = ("os.mkdir", "os.makedirs", ".mkdir")
CHECKPOINTS = ("torch.save", "shutil.copy", "shutil.copyfile")
LOADS = ("torch.load", "torch.jit.load", ".from_pretrained", "safetensors.torch.load_file")
REMOVALS = ("os.remove", "os.unlink", ".unlink")
MOVES = ("os.rename", "os.replace", "shutil.move", ".rename", ".replace")
FOLDER_REMOVALS = ("shutil.rmtree", "distutils.dir_util.remove_tree", "send2trash.send2trash")
INSPECTIONS = ("os.stat", ".stat", *(f"os.path.get{what}" for what in ("size", "mtime", "ctime", "atime")))
READS = (
    *("numpy.load", "numpy.loadtxt", "numpy.genfromtxt", "numpy.fromfile", "joblib.load", "scipy.io.loadmat"),
    *("pandas.read_*", "PIL.Image.open", "cv2.imread", "imageio.imread", ".read_text", ".read_bytes"),
    *("os.walk", "os.listdir", "os.scandir", "glob.glob", "os.readlink", *INSPECTIONS),
)
# Any other library that is given a file's path may read it.
ONLY_NAME_A_FILE = (
    *("pathlib.", "logging.", "loguru.", "shutil.", "warnings.", "tqdm.", "re.", "sys.", "helper.", "termcolor."),
    *("wandb.", "mlflow.", "threading.", "multiprocessing.", "concurrent.", "functools.", "copy.", "undefined."),
    *("urllib.parse.", "requests.", "pprint.", "json.dumps", "hashlib."),
)
READING_METHODS = (".load", ".Load", ".read", ".parse", ".from_", ".restore")
LAZY_LISTINGS = (".glob", ".rglob", ".iterdir", "glob.iglob")
# What these give cannot be sent to another rank: it does not pickle, or the script may steer it as it goes.
WALKS = ("os.walk", "os.scandir")
LISTINGS = (*LAZY_LISTINGS, *WALKS, "os.listdir", "glob.glob")
PROBES = (
    *LISTINGS,
    *("os.path.exists", "os.path.lexists", "os.path.isdir", "os.path.isfile", "os.path.islink", "os.access"),
    *(".exists", ".is_dir", ".is_file", ".is_symlink", "torchvision.datasets.utils.check_integrity"),
)
LOGGERS = (
    *("torch.utils.tensorboard.SummaryWriter", "tensorboardX.SummaryWriter", "tensorboard_logger.Logger"),
    *("visdom.Visdom", *TRACKERS),
    *("tensorflow.summary.FileWriter", "tensorflow.summary.create_file_writer", "visualdl.LogWriter"),
)
LOGGER_FOLDERS = ("log_dir", "logdir")  # attributes
LOGGING_CALLS = (
    *("tensorboard_logger.configure", "tensorboard_logger.log_value", "nni.report*"),
    *("mlflow.log*", "mlflow.set*", "mlflow.pytorch.log*"),
)
