"""A constant is certain only if every way through the code leaves it. Here some run leaves `total` true."""

import textwrap

import pytest

from tests.rules.support import assert_rewritten

FLOWS = {
    "attribute-in-try": """
        class S:
            def __init__(s):
                s.t = True
                try:
                    open('a')
                    s.t = False
                except IOError:
                    pass
        total = S().t
    """,
    "call-in-try": """
        class S:
            def __init__(s):
                s.t = True
                try:
                    s.load()
                except IOError:
                    pass
            def load(s):
                open('a')
                s.t = False
        total = S().t
    """,
    "item-in-try": """
        d = {'t': True}
        try:
            open('a')
            d['t'] = False
        except IOError:
            pass
        total = d['t']
    """,
    "middle-of-try": """
        total = False
        try:
            total = True
            open('a')
            total = False
        except IOError:
            pass
    """,
    "middle-of-try-seen-by-handler": """
        k = False
        total = False
        try:
            k = True
            open('a')
            k = False
        except IOError:
            total = k
    """,
    "after-a-try-that-returns": """
        def f():
            try:
                open('a')
                return False
            except IOError:
                pass
            return True
        total = f()
    """,
    "raised-after-it-is-set": """
        total = False
        try:
            if sys.argv[1:]:
                total = True
                raise ValueError
        except ValueError:
            pass
    """,
    "suppressed": """
        import contextlib
        total = True
        with contextlib.suppress(IOError):
            open('a')
            total = False
    """,
    "break": """
        total = False
        for a in sys.argv:
            total = True
            if a:
                break
            total = False
    """,
    "search-in-a-table": """
        total = False
        for a in (True, False):
            total = a
            if sys.argv[1:]:
                break
    """,
    "sure-break": """
        for total in (True, False):
            if total:
                break
    """,
    "endless-loop": """
        while True:
            total = True
            if sys.argv[1:]:
                break
            total = False
    """,
    "continue-in-a-short-loop": """
        total = False
        for a in (1,):
            total = True
            if sys.argv[1:]:
                continue
            total = False
    """,
    "nested-break": """
        total = False
        for a in sys.argv:
            total = True
            if a:
                if sys.argv[1:]:
                    break
            total = False
    """,
    "nonlocal-after-a-return": """
        def f():
            t = True
            def g():
                nonlocal t
                if sys.argv[1:]:
                    return
                t = False
            g()
            return t
        total = f()
    """,
    "call-behind-or": """
        class S:
            def __init__(s):
                s.t = True
                sys.argv[1:] or s.off()
            def off(s):
                s.t = False
        total = S().t
    """,
    "walrus-behind-and": """
        total = True
        if sys.argv[1:] and (total := False):
            pass
    """,
    "filtered-comprehension": """
        class S:
            t = True
            def off(s):
                s.t = False
        s = S()
        [s.off() for a in (1,) if sys.argv[1:]]
        total = s.t
    """,
    "generator-that-never-runs": """
        class S:
            t = True
        s = S()
        def g():
            s.t = False
            yield 1
        it = g()
        total = s.t
    """,
    "context-manager": """
        import contextlib
        class S:
            t = False
        s = S()
        @contextlib.contextmanager
        def c():
            s.t = True
            yield
            s.t = False
        with c():
            total = s.t
    """,
    "one-of-two-dicts": """
        a = {'t': True}
        b = {'t': True}
        c = a if sys.argv[1:] else b
        c['t'] = False
        total = a['t']
    """,
    "one-of-two-instances": """
        class S:
            def __init__(s):
                s.t = True
        a, b = (S(), S())
        c = a if sys.argv[1:] else b
        c.t = False
        total = a.t
    """,
    "one-of-many-instances": """
        class S:
            def __init__(s):
                s.t = True
        l = [S() for _ in sys.argv]
        l[0].t = False
        total = l[1].t
    """,
    "shuffled": "flags = [False, True]\nrandom.shuffle(flags)\ntotal = flags[0]",
    "cleared": "flags = {'t': False}\nflags.clear()\ntotal = flags.get('t', True)",
    "default-of-an-optional-key": """
        flags = {}
        if sys.argv[1:]:
            flags['t'] = False
        flags.setdefault('t', True)
        total = flags['t']
    """,
    "filled-up": "import itertools\nfor _, total in itertools.zip_longest([1, 2], [False], fillvalue=True): pass",
    "configured-by-a-library": "import library\nflags = {'t': False}\nlibrary.configure(flags)\ntotal = flags['t']",
    "parent-skipped": """
        class First:
            def flag(self): return bool(sys.argv[1:])
        class Second(First):
            def flag(self): return False
        class Third(Second):
            def flag(self): return super(Second, self).flag()
        total = Third().flag()
    """,
    "loop-with-no-round": """
        class S:
            def __init__(s):
                s.t = True
                for a in sys.argv[1:]:
                    s.t = False
        total = S().t
    """,
}


def summed_if_total(flow):
    top = f"{textwrap.dedent(flow)}\nhow = 'sum' if total else 'mean'"
    return {"top": top, "loss": "loss = F.cross_entropy(out, y, reduction=how)"}


@pytest.mark.parametrize("flow", FLOWS.values(), ids=FLOWS)
def test_the_loss_may_be_a_sum(flow):
    assert_rewritten(summed_if_total(flow), ["DDP131"])


@pytest.mark.parametrize(
    "flow",
    [
        "total = True\ntry:\n    total = False\nexcept IOError:\n    raise",
        "for total in (True, False):\n    print(total)",
        "one = {'t': True} if sys.argv[1:] else {'t': 1}\none['t'] = False\ntotal = one['t']",
    ],
)
def test_a_constant_that_every_way_leaves_is_certain(flow):
    assert_rewritten(summed_if_total(flow), ["!DDP131"])
