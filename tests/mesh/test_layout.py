import pytest

from isoshard import InputError
from isoshard.mesh.layout import Layout


def test_the_first_axis_varies_fastest():
    layout = Layout.parse("pp=2, dp=3,TP=4")
    assert (layout.ranks, str(layout)) == (24, "pp=2,dp=3,tp=4")
    assert layout.peers(17, "tp") == (16, 17, 18, 19)
    assert layout.peers(17, "dp") == (13, 17, 21)
    assert layout.peers(17, "pp") == (5, 17)
    assert layout.peers(17, "cp") == (17,)


def test_a_grid_counts_all_its_ranks():
    layout = Layout.parse("tp=2x3,dp=2")
    assert (layout.ranks, str(layout)) == (12, "dp=2,tp=2x3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tp", "cannot read 'tp'"),
        ("tp=-1", "cannot read"),
        ("tp=2 dp=2", "cannot read"),
        ("zp=2", "no axis is called 'zp'"),
        ("tp=2,tp=2", "given twice"),
        ("dp=0", "at least 1"),
        ("dp=2x2", "only tp can be a grid"),
        ("dp=999999", "the limit is"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(InputError, match=message):
        Layout.parse(text)
