"""Connectomes keep their direction, their labels and their units all the way into a run."""

import bz2
import zipfile

import numpy as np
import pytest

import ratesim as rs
from ratesim.data import conduction_delays, pulse, read_connectome

# Only lA projects, to rB, over 12 mm.
TVB = {
    "weights.txt": "0 0 0\n2 0 0\n0 0 0\n",
    "tract_lengths.txt": "0 9 3\n12 0 6\n3 6 0\n",
    "centres.txt": "lA 1 2 3\nrB 4 5 6\n46 7 8 9\n",
}


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_a_pulse_travels_from_column_to_row_after_length_over_speed(tmp_path):
    brain = read_connectome(zipped(tmp_path / "brain é.zip", TVB))
    areas = rs.Population(3, "r : 1 \n I : 1", name="areas", coords={"unit": brain.post.values})
    delay = conduction_delays(brain.lengths, speed=3)
    tracts = rs.Synapses(areas, areas, "I_post = w * r_pre (summed)", w=brain.weights, delay=delay)
    kick = pulse(1 * rs.ms, 1 * rs.ms)
    net = rs.Network(areas, tracts, dt=1 * rs.ms)
    received = net.run(8 * rs.ms, inputs={"areas.r": kick}, backend="numpy")["areas"].I
    assert received.sel(unit="rB", time=5) == received.sum() == 2


def test_zips_with_folders_compression_and_other_spellings(tmp_path):
    expected = read_connectome(zipped(tmp_path / "plain.zip", TVB))
    assert list(expected.pre) == ["lA", "rB", "46"]
    assert list(expected.centres.sel(post="rB")) == [4, 5, 6]
    members = {
        "my brain/weights.txt.bz2": bz2.compress(TVB["weights.txt"].encode()),
        "my brain/Tract_Lengths.txt": "\ufeff" + TVB["tract_lengths.txt"].replace("\n", "\r\n"),
        "my brain/centers.txt": TVB["centres.txt"],
        "__MACOSX/my brain/._weights.txt": b"\x00\x05",
    }
    assert read_connectome(zipped(tmp_path / "odd.zip", members)).identical(expected)
    for name, text in TVB.items():
        (tmp_path / name).write_text(text)
    assert read_connectome(tmp_path).identical(expected)


def test_lengths_are_matched_to_weights_by_name(tmp_path):
    (tmp_path / "w.csv").write_text(",a,b\na,0,5\nb,7,0")
    (tmp_path / "l.csv").write_text(",b,a\nb,0,70\na,50,0")
    brain = read_connectome(tmp_path / "w.csv", tmp_path / "l.csv", rows="pre", length_unit="cm")
    np.testing.assert_array_equal(brain.weights, [[0, 7], [5, 0]])
    np.testing.assert_array_equal(brain.lengths, 10 * brain.weights)
    delays = conduction_delays(brain.lengths, 10)
    np.testing.assert_allclose(delays.to("ms").magnitude, [[0, 70], [50, 0]])


def test_one_subject_of_an_archive(tmp_path):
    stack = np.arange(1, 4)[:, None, None] * (1 - np.eye(2))
    np.savez(tmp_path / "group.npz", weights=stack, lengths=10 * stack)
    brain = read_connectome(tmp_path / "group.npz", layer=2)
    assert (brain.weights[0, 1], brain.lengths[0, 1]) == (3, 30)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"centres.txt": TVB["centres.txt"]}, "no weights.txt"),
        (TVB | {"old/weights.txt": "1"}, "more than one"),
        (TVB | {"tract_lengths.txt": "0 4\n4 0"}, "of one size"),
        (TVB | {"tract_lengths.txt": "0 9 3\n-1 0 6\n3 6 0"}, "negative"),
    ],
)
def test_faulty_archives(tmp_path, members, cause):
    with pytest.raises(rs.RatesimError, match=cause):
        read_connectome(zipped(tmp_path / "bad.zip", members))


@pytest.mark.parametrize("name", ["lengths.txt", "tract_lengths.csv.bz2", "tract_lengths.dat"])
def test_usual_names_of_lengths_are_read(tmp_path, name):
    text = TVB["tract_lengths.txt"].encode()
    members = {
        "weights.txt": TVB["weights.txt"],
        name: bz2.compress(text) if "bz2" in name else text,
    }
    assert read_connectome(zipped(tmp_path / "b.zip", members)).lengths[1, 0] == 12


def test_lengths_under_another_name_are_not_lost(tmp_path):
    members = {"weights.txt": TVB["weights.txt"], "notes.txt": "Subject 4"}
    assert "lengths" not in read_connectome(zipped(tmp_path / "none.zip", members))
    path = zipped(tmp_path / "b.zip", members | {"b/mm.txt": TVB["tract_lengths.txt"]})
    with pytest.raises(rs.RatesimError, match=r"lengths='b/mm\.txt'"):
        read_connectome(path)
    assert read_connectome(path, lengths="b/mm.txt").lengths[1, 0] == 12
    assert "lengths" not in read_connectome(path, lengths=False)
    np.savez(tmp_path / "b.npz", weights=np.ones((2, 2)), Dmat=np.full((2, 2), 9))
    with pytest.warns(UserWarning, match="Dmat"):
        read_connectome(tmp_path / "b.npz")
    np.savez(tmp_path / "b.npz", SC=np.ones((2, 2)), LEN=np.full((2, 2), 9))
    with pytest.raises(rs.RatesimError, match="weights=: SC, LEN"):
        read_connectome(tmp_path / "b.npz")


def test_a_triangle_of_tracts_needs_a_word(tmp_path):
    path = tmp_path / "mrtrix.csv"
    path.write_text("# command_history: tck2connectome a.tck\n0,25,7\n0,0,11\n0,0,0\n")
    with pytest.raises(rs.RatesimError, match="triangle"):
        read_connectome(path, rows="post")
    brain = read_connectome(path, path, symmetric=True)
    assert brain.weights[1, 0] == brain.lengths[1, 0] == brain.weights[0, 1] == 25
    assert read_connectome(path, rows="post", symmetric=False).weights[1, 0] == 0
