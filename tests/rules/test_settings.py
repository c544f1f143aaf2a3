"""A default that a settings file or the command line may replace is never taken for the value of the run."""

import textwrap

import pytest

from tests.rules.support import assert_rewritten, case, script
from tests.support import migrate

GIVEN = "json.loads(sys.argv[1])"
PLAIN = "class Settings:\n    how = 'mean'\ncfg = Settings()\n"
NESTED = "class Loss:\n    how = 'mean'\nclass Settings:\n    def __init__(self):\n        self.loss = Loss()\n"
NESTED += "cfg = Settings()\n"
NODE = "from yacs.config import CfgNode\ncfg = CfgNode()\ncfg.loss = CfgNode()\ncfg.loss.how = 'mean'\n"
EASY = "from easydict import EasyDict\ncfg = EasyDict()\ncfg.loss = EasyDict()\ncfg.loss.how = 'mean'\n"
OWN_DICT = "class Attributes(dict):\n    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__\n"
OWN_DICT += "cfg = Attributes()\ncfg.loss = Attributes()\ncfg.loss.how = 'mean'\n"
DICT = "cfg = {'how': 'mean'}\n"
RECORD = "import dataclasses\n@dataclasses.dataclass\nclass Settings:\n    how: str = 'mean'\n"
EACH = f"for key, value in {GIVEN}.items():\n    "
MERGED = "cfg.merge_from_file(sys.argv[1])"
DERIVED = "import proto, pydantic, tap\nclass Settings({}):\n    how: str = 'mean'\n"
IN_SECTIONS = f"{EACH}for inner in value:\n        cfg[key][inner] = value[inner]"
MERGE = (
    "def merge(given, into):\n    for key, value in given.items():\n        if isinstance(value, dict):\n"
    f"            merge(value, into[key])\n        else:\n            into[key] = value\nmerge({GIVEN}, cfg)"
)


def reads(name, setup, setting, expected="DDP131"):
    return case(name, expected, setup=setup, loss=f"loss = F.cross_entropy(out, y, reduction={setting})")


def takes(name, decorator, top):
    criterion = f"@{decorator}\ndef criterion(out, y, how='mean'):\n    return F.cross_entropy(out, y, reduction=how)"
    return case(name, "DDP131", top=f"{top}\n{criterion}", loss="loss = criterion(out, y)")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        reads("setattr", f"{PLAIN}{EACH}setattr(cfg, key, value)", "cfg.how"),
        reads("setattr-of-the-class", f"{PLAIN}{EACH}setattr(Settings, key, value)", "cfg.how"),
        reads("setattr-of-a-section", f"{NESTED}{EACH}setattr(getattr(cfg, key), value[0], value[1])", "cfg.loss.how"),
        reads("item-of-attributes", f"{PLAIN}{EACH}cfg.__dict__[key] = value", "cfg.how"),
        reads("update-of-attributes", f"{PLAIN}cfg.__dict__.update({GIVEN})", "cfg.how"),
        reads("vars", f"{PLAIN}vars(cfg).update(**{GIVEN})", "cfg.how"),
        reads("parsed-into", f"{PLAIN}argparse.ArgumentParser().parse_args(namespace=cfg)", "cfg.how"),
        reads("exec", "how = 'mean'\nexec(open(sys.argv[1]).read())", "how"),
        reads("exec-in-a-function", f"{PLAIN}def put(key):\n    exec(f'cfg.{{key}} = 1')\nput(sys.argv[1])", "cfg.how"),
        reads("globals", f"how = 'mean'\nglobals().update({GIVEN})", "how"),
        reads("yacs-file", f"{NODE}cfg.merge_from_file(sys.argv[1])", "cfg.loss.how"),
        reads("yacs-list", f"{NODE}cfg.merge_from_list(sys.argv[1:])", "cfg.loss.how"),
        reads("yacs-items", NODE + IN_SECTIONS, "cfg.loss.how"),
        reads("yacs-merged-by-hand", NODE + MERGE, "cfg.loss.how"),
        reads("library-update", f"{NODE}cfg.loss.update({GIVEN})", "cfg.loss.how"),
        reads("easydict-items", EASY + IN_SECTIONS, "cfg.loss.how"),
        reads("easydict-merged", EASY + MERGE, "cfg.loss.how"),
        reads("easydict-update", f"{EASY}cfg.update({GIVEN})", "cfg.loss.how"),
        reads("easydict-setattr", f"{EASY}{EACH}setattr(cfg.loss, key, value)", "cfg.loss.how"),
        reads("own-dict-merged", OWN_DICT + MERGE, "cfg.loss.how"),
        reads("dict-items", f"{DICT}{EACH}cfg[key] = value", "cfg['how']"),
        reads("dict-update", f"{DICT}cfg.update({GIVEN})", "cfg['how']"),
        reads("dict-keywords", f"{DICT}cfg.update(**{GIVEN})", "cfg['how']"),
        reads("dict-display", f"{DICT}cfg = {{**cfg, **{GIVEN}}}", "cfg['how']"),
        reads("dict-call", f"{DICT}cfg = dict(cfg, **{GIVEN})", "cfg['how']"),
        reads("dict-union", f"{DICT}cfg |= {GIVEN}", "cfg['how']"),
        reads("dict-filtered", f"{DICT}cfg.update({{k: v for k, v in {GIVEN}.items() if v}})", "cfg['how']"),
        reads("namespace", f"{DICT}cfg.update({GIVEN})\ncfg = argparse.Namespace(**cfg)", "cfg.how"),
        reads("dataclass", f"{RECORD}cfg = Settings(**{GIVEN})", "cfg.how"),
        reads(
            "named-tuple",
            f"import typing\nclass Settings(typing.NamedTuple):\n    how: str = 'mean'\ncfg = Settings(**{GIVEN})",
            "cfg.how",
        ),
        reads(
            "library-base",
            "import transformers\nclass Settings(transformers.PretrainedConfig):\n    def __init__(self, **given):\n"
            f"        self.how = 'mean'\n        super().__init__(**given)\ncfg = Settings(**{GIVEN})",
            "cfg.how",
        ),
        reads("list", f"cfg = {{'ways': ['mean']}}\ncfg.update({GIVEN})", "cfg['ways'][0]"),
        reads("yacs-with-data", NODE.replace("cfg.loss =", "cfg.data = 1\ncfg.loss =") + MERGED, "cfg.loss.how"),
        reads("yacs-with-items", NODE.replace("cfg.loss =", "cfg[id(0)] = 1\ncfg.loss =") + MERGED, "cfg.loss.how"),
        reads("one-of-two", f"{NODE}cfg = cfg if sys.argv else CfgNode()\n{MERGED}", "cfg.loss.how"),
        reads(
            "dotted-key",
            f"{NODE}{EACH}part = cfg\n    for name in key[:-1]:\n        part = part[name]\n    part[key[-1]] = value",
            "cfg.loss.how",
        ),
        reads("library-function", f"import nni\n{PLAIN}nni.utils.merge_parameter(cfg, {GIVEN})", "cfg.how"),
        reads("library-reads-a-file", f"{NODE}cfg.read(sys.argv[1])", "cfg.loss.how"),
        reads("flag-of-absl", f"import flags\n{NODE}flags.DEFINE_config_dict('cfg', cfg)", "cfg.loss.how"),
        reads("clearml", f"import clearml\n{DICT}clearml.Task.init().connect(cfg)", "cfg['how']"),
        reads("parses-itself", f"{DERIVED.format('tap.Tap')}cfg = Settings()\ncfg.parse_args()", "cfg.how"),
        reads("class-updates-itself", f"{DERIVED.format('proto.Proto')}Settings._update(sys.argv)", "Settings.how"),
        reads("environment", f"{DERIVED.format('pydantic.BaseSettings')}cfg = Settings()", "cfg.how"),
        reads("new-attributes", f"{PLAIN}cfg.__dict__ = {GIVEN}", "cfg.how"),
        reads("setattr-method", f"{PLAIN}{EACH}cfg.__setattr__(key, value)", "cfg.how"),
        reads("setattr-of-object", f"{PLAIN}{EACH}object.__setattr__(cfg, key, value)", "cfg.how"),
        reads("setitem-method", f"{DICT}{EACH}cfg.__setitem__(key, value)", "cfg['how']"),
        reads("own-module", f"how = 'mean'\n{EACH}setattr(sys.modules[__name__], key, value)", "how"),
        reads("locals", f"how = 'mean'\nlocals().update({GIVEN})", "how"),
        reads(
            "replaced-on-one-way",
            f"class Settings:\n    pass\ncfg = Settings()\n{EACH}setattr(cfg, key, value)\n"
            "if sys.argv:\n    cfg.how = 'mean'",
            "cfg.how",
        ),
        reads("only-logged", f"import wandb\n{DICT}wandb.config.update(cfg)\nprint(cfg)", "cfg['how']", "!DDP13"),
        takes("gin", "gin.configurable", "import gin"),
        takes("sacred", "experiment.capture", "import sacred\nexperiment = sacred.Experiment()"),
        reads("never-merged", NODE + "cfg.freeze()", "cfg.loss.how", "!DDP13"),
        reads("another-name", f"{PLAIN}setattr(cfg, 'other', {GIVEN})", "cfg.how", "!DDP13"),
        reads("another-prefix", f"{DICT}{EACH}cfg['extra_' + key] = value\nhow = cfg['how']", "how", "!DDP13"),
        reads("another-section", f"{NODE}cfg.log = CfgNode()\ncfg.log.update({GIVEN})", "cfg.loss.how", "!DDP13"),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


def test_a_model_that_only_a_settings_file_chooses():
    top = (
        "class Taught(Net):\n    def __init__(self):\n        super().__init__()\n        self.teacher = Net()\n"
        "    def forward(self, x):\n        with torch.no_grad():\n            hint = self.teacher(x)\n"
        f"        return self.head(self.body(hint))\n{NODE}cfg.taught = False\ncfg.merge_from_file(sys.argv[1])"
    )
    model = "model = nn.DataParallel((Taught() if cfg.taught else Net()).cuda())"
    assert_rewritten({"top": top, "model": model}, ["find_unused_parameters=True"])


@pytest.mark.parametrize("runner", ["fire.Fire", "tyro.cli", "plac.call", "jsonargparse.CLI"])
def test_the_defaults_of_a_command(runner):
    body = textwrap.indent(script(loss="loss = F.cross_entropy(out, y, reduction=how)"), "    ")
    outcome = migrate(f"import {runner.partition('.')[0]}\ndef main(how='mean'):\n{body}\n{runner}(main)")
    assert outcome.status == "migrated" and "DDP131" in outcome.codes


def test_an_option_called_data_is_no_tensor():
    top = "args = argparse.ArgumentParser().parse_args()\nargs.how = 'mean'\nargs.data = 'sets/' + args.data"
    assert_rewritten({"top": top, "loss": "loss = F.cross_entropy(out, y, reduction=args.how)"}, ["!DDP13"])


def switch(top, test, arm="loss = loss - out.std()"):
    outcome = migrate(script(top=top, loss=f"loss = F.cross_entropy(out, y)\nif {test}:\n    {arm}"))
    return [each.message for each in outcome.findings if each.code == "DDP189"]


@pytest.mark.parametrize(
    ("top", "test", "name"),
    [
        ("SPREAD = False", "SPREAD", "SPREAD"),
        ("SPREAD = None", "SPREAD is not None", "SPREAD"),
        ("SPREAD = 0\nweight = SPREAD", "weight > 0 and epoch", "weight"),
        (PLAIN, "cfg.how == 'spread'", "cfg.how"),
        (DICT, "cfg['how'] != 'mean'", "cfg['how']"),
    ],
)
def test_a_constant_that_switches_code_off_is_named(top, test, name):
    (message,) = switch(top, test)
    assert message.startswith(f"`{name}` is set at train.py:")


@pytest.mark.parametrize(
    "arguments",
    [
        ("SPREAD = True", "SPREAD"),
        ("import enum\nclass Way(enum.Enum):\n    A = 1\n    B = 2", "Way.A is Way.B"),
        ("SPREAD = sys.argv[1]", "SPREAD"),
        ("VERBOSE = False", "VERBOSE", "print(loss)"),
        ("try:\n    import fast\n    SLOW = False\nexcept ImportError:\n    SLOW = True", "SLOW"),
    ],
)
def test_no_switch_is_named_where_nothing_of_weight_is_left_out(arguments):
    assert not switch(*arguments)


def test_a_key_that_is_read_as_an_attribute_is_a_switch_too():
    assert "DDP189" in migrate(script(top=EASY, setup="if cfg.loss.how != 'mean':\n    model.half()")).codes
