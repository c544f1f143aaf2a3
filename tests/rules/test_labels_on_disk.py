"""A model's results go to files, from which a dataset takes them."""

import pytest

from tests.rules.support import assert_rewritten

DATASET = """\
class Labelled(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder = folder
        {built}
    def __len__(self):
        return 32
    def __getitem__(self, index):
        return torch.ones(4), np.load({path})
"""
LABEL = "with torch.no_grad():\n    np.save({}, model(torch.ones(1, 4)).cpu().numpy())"
IN_FOLDER = "os.path.join(self.folder, '%d.npy' % index)"


def slots(path, written, built="pass"):
    return {
        "top": "folder = sys.argv[1]\n" + DATASET.format(path=path, built=built),
        "loader": "loader = DataLoader(Labelled(folder), 8)",
        "after_epoch": LABEL.format(written),
    }


@pytest.mark.parametrize(
    ("path", "written"),
    [
        ("'labels.npy'", "'labels.npy'"),
        (IN_FOLDER, "os.path.join(folder, '%d.npy' % epoch)"),
        ("f'{folder}/{index}.npy'", "folder + '/%d.npy' % epoch"),
    ],
)
def test_a_pass_waits_for_the_labels(path, written):
    assert_rewritten(slots(path, written), ["wait_for_main_process()\n    for x, y in"])


def test_results_in_another_folder_cost_no_barrier():
    assert_rewritten(slots(IN_FOLDER, "os.path.join(sys.argv[2], '%d.npy' % epoch)"), ["!wait_for_main_process"])


def test_a_listing_waits_for_them_too():
    end = "import glob\nprint(glob.glob('pseudo/' + '*.npy'))"
    assert_rewritten({"after_epoch": LABEL.format("f'pseudo/{epoch}.npy'"), "end": end}, ["wait_for_main_process()"])


def test_a_file_is_moved_only_once_all_have_read_it():
    end = "torch.save(model.state_dict(), 'a.pt')\nsaved = open('a.pt', 'rb').read()\nos.rename('a.pt', 'b.pt')"
    assert_rewritten({"end": end}, [".read()\nwait_for_main_process()"])


def test_a_write_and_its_read_in_one_statement_get_a_warning_and_no_useless_barrier():
    save = "def save(path):\n    torch.save(model.state_dict(), path)\n    return path\n"
    assert_rewritten({"end": f"{save}model.load_state_dict(torch.load(save('a.pt')))"}, ["DDP172", "!wait_for_main"])
