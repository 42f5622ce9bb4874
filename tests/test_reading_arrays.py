import json
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import latentbench as lb
from latentbench.cli import main

RNG = np.random.default_rng(0)
TALL, CUBE = RNG.normal(size=(30, 3)), RNG.normal(size=(4, 30, 3))
TRIALS = [TALL, TALL[:12] + 1, TALL[:1] + 2]


def assert_holds(recording, sequences):
    assert recording.data.lengths.tolist() == [len(sequence) for sequence in sequences]
    found = recording.data.flat[recording.data.within]
    np.testing.assert_array_equal(found, np.concatenate(sequences).reshape(found.shape))


def cell(items):
    array = np.empty(len(items), dtype=object)
    for n, item in enumerate(items):
        array[n] = item
    return array


@pytest.fixture
def matlab(tmp_path):
    def write(**variables):
        scipy.io.savemat(tmp_path / "data.mat", variables, do_compression=True)
        return tmp_path / "data.mat"

    return write


@pytest.mark.parametrize(
    ("source", "axes", "sequences"),
    [
        (TALL[:, 0], (), [TALL[:, :1]]),
        (TALL, (), [TALL]),
        (TALL.tolist(), (), [TALL]),
        (TALL[:, 0].tolist(), (), [TALL[:, :1]]),
        (TALL.T, "channel,time", [TALL]),
        (TALL.T, "sequence,time", list(TALL.T)),
        (CUBE, (), list(CUBE)),
        (CUBE.transpose(2, 1, 0), "channel,time,sequence", list(CUBE)),
        (CUBE.transpose(1, 0, 2), "time,channel,channel", [np.hstack(list(CUBE))]),
        (TRIALS, (), TRIALS),
        ([trial.T for trial in TRIALS], (), TRIALS),
        (lb.Sequences(CUBE[:2], [30, 1], CUBE[2:]), (), [CUBE[0], CUBE[1, :1]]),
        ([[1, 5, 2], [4, 3]], (), [[1, 5, 2], [4, 3]]),
        (np.ma.masked_less(TALL, 0), (), [np.where(TALL < 0, np.nan, TALL)]),
    ],
)
def test_arrays_in_memory(source, axes, sequences):
    assert_holds(lb.read(source, axes=axes), sequences)


@pytest.mark.parametrize(
    "shape", [(3, 30), (20, 20), (60, 50), (4, 3, 30), (900, 5, 3), (2, 9, 3, 3)]
)
def test_an_axis_is_never_guessed_against_the_odds(shape):
    with pytest.raises(lb.UsageError, match=r"ambiguous.*time axis.*--axes"):
        lb.read(np.zeros(shape))


def test_an_infinite_value_is_placed():
    cube = CUBE.copy()
    cube[2, 7, 1] = np.inf
    with pytest.raises(lb.UsageError, match=r"sequence 2, row 7 .*column '1' is infinite"):
        lb.read(cube)


def test_a_code_for_missing_matches_in_single_precision():
    assert lb.read(np.float32([1, -999.9, 3]), missing=-999.9).summary()["missing"] == 1


def test_numpy_files(tmp_path):
    np.save(tmp_path / "one.npy", CUBE.astype(">f8"))
    assert_holds(lb.read(tmp_path / "one.npy"), list(CUBE))
    np.savez(tmp_path / "many.npz", *TRIALS)
    assert_holds(lb.read(tmp_path / "many.npz"), TRIALS)
    np.savez(tmp_path / "named.npz", y=CUBE, u=CUBE[:, :-1, 0], rate=100, who=["me"])
    named = lb.read(tmp_path / "named.npz", outputs="y[2],y[0]", inputs="u")
    assert_holds(named, list(CUBE[..., [2, 0]]))
    np.testing.assert_array_equal(named.data.inputs[:, :-1, 0], CUBE[:, :-1, 0])
    np.save(tmp_path / "fields.npy", np.rec.fromarrays([np.arange(30), *TALL.T], names="t,a,b,c"))
    assert_holds(lb.read(tmp_path / "fields.npy"), [TALL])
    np.save(tmp_path / "objects.npy", cell(TRIALS))
    with pytest.raises(lb.UsageError, match="pickled"):
        lb.read(tmp_path / "objects.npy")


def test_matlab_structs_and_cells(matlab):
    nested = matlab(exp={"rig": {"y": TALL, "u": TALL[:, 0], "name": "A"}, "fs": 100})
    recording = lb.read(nested, outputs="exp.rig.y", inputs="exp.rig.u")
    assert recording.output_names == [f"exp.rig.y[{n}]" for n in range(3)]
    assert_holds(recording, [TALL])
    assert_holds(lb.read(matlab(trials=cell(TRIALS))), TRIALS)
    assert_holds(lb.read(matlab(spikes=scipy.sparse.csc_array(TALL))), [TALL])
    structs = np.array([(trial.T, 7) for trial in TRIALS], [("spikes", "O"), ("condition", "O")])
    assert_holds(lb.read(matlab(trial=structs), outputs="trial.spikes"), TRIALS)
    with_times = {"trial": cell([TALL.T, TALL.T + 1]), "time": cell([np.arange(30.0)] * 2)}
    assert_holds(lb.read(matlab(data=with_times)), [TALL, TALL + 1])


def test_a_time_vector_and_trial_labels_show_the_axes(matlab):
    counts, times = RNG.poisson(1, (8, 40)).astype(np.uint8), np.arange(-20, 20)
    path = matlab(train=counts, t=times, direction=np.arange(8) % 2)
    assert_holds(lb.read(path, outputs="train"), list(counts))
    with pytest.raises(lb.UsageError, match=r"train \(8 x 40\), t \(40\), direction \(8\)"):
        lb.read(path)
    with pytest.raises(lb.UsageError, match="ambiguous"):
        lb.read(matlab(eeg=counts, t=times))
    assert_holds(lb.read(matlab(eeg=counts, t=np.arange(8))), [counts])
    with pytest.raises(lb.UsageError, match="uneven"):
        lb.read(matlab(y=TALL, time=np.r_[0:10, 20:40]))
    with pytest.raises(lb.UsageError, match=r"u \(20\) and y \(30 x 3\) do not have the same"):
        lb.read(matlab(y=TALL, u=TALL[:20, 0]), inputs="u")


def test_variables_are_named_as_the_clock_or_left_out(matlab):
    path = matlab(y=TALL, other=CUBE, when=np.arange(30) ** 2)
    assert_holds(lb.read(path, exclude="other,when,y[1]"), [TALL[:, [0, 2]]])
    with pytest.raises(lb.UsageError, match=r"uneven.*'when'"):
        lb.read(path, outputs="y", time="when")
    with pytest.raises(lb.UsageError, match="not one time for each step"):
        lb.read(path, outputs="y", time="other")


def test_matlab_7_3(tmp_path):
    path = tmp_path / "new.mat"
    with h5py.File(path, "w", userblock_size=512) as file:

        def put(name, value, kind="double"):
            file[name] = value
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
            return file[name].ref

        put("s/y", TALL.T)
        file["s"].attrs["MATLAB_class"] = np.bytes_("struct")
        references = [[put(f"#refs#/{n}", trial.T)] for n, trial in enumerate(TRIALS)]
        put("trials", np.array(references, h5py.ref_dtype), "cell")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_holds(lb.read(path, outputs="s.y"), [TALL])
    assert_holds(lb.read(path, outputs="trials"), TRIALS)
    with h5py.File(path, "r+") as file:
        file.create_dataset("s/huge", (10**6, 10**5), "f8", chunks=True)
    with pytest.raises(lb.UsageError, match="over the limit"):
        lb.read(path, outputs="s.huge")


@pytest.mark.parametrize("suffix", ["mat", "npy", "npz", "xlsx", "parquet"])
def test_a_damaged_file_gets_a_message(tmp_path, suffix):
    (path := tmp_path / f"bad.{suffix}").write_bytes(b"PK\x03\x04 and then nothing of use")
    with pytest.raises(lb.UsageError, match=f"bad.{suffix}: "):
        lb.read(path)


def test_an_archive_is_sized_before_it_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        archive.writestr("y.npy", b"")
        archive.getinfo("y.npy").file_size = 10**9
    with pytest.raises(lb.UsageError, match="unpacked bytes are over the limit"):
        lb.read(tmp_path / "large.npz")


def test_inspect(tmp_path, capsys):
    np.savez(tmp_path / "data.npz", y=[[1, -200], [3, 4], [5, 0]], u=[7, 9, 8])
    arguments = ["inspect", str(tmp_path / "data.npz"), "--inputs", "u", "--missing", "-200"]
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--json"])
    summary = json.loads(capsys.readouterr().out)
    expected = {"sequences": 1, "steps": 3, "outputs": ["y[0]", "y[1]"], "inputs": ["u"]}
    expected |= {"missing": 1, "first": [1, None], "last": [5, 0]}
    assert {name: summary[name] for name in expected} == expected
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    assert "y (3 x 2) is read as time x channel" in capsys.readouterr().out
