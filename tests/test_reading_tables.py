import os
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentbench as lb
from latentbench.data.recordings import options

NAN = np.nan
VALUES = [[1.5, -2.0], [0.25, 1200.0], [3.0, 4.5]]


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="data.csv", encoding="utf-8", **how):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return lb.read(tmp_path / name, **how)

    return read_text


def values(recording):
    return recording.data.flat[recording.data.within]


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,-2\n0.25,1200\n3,4.5\n",
        "\ufeffa;b\r\n1,5;-2\r\n0,25;1.200\r\n3;4,5\r\n;\r\n",
        'a,b\r\r\n"1,5",-2\r\r\n"0,25",1200\r\r\n3,"4,5"\r\r\n',
        'a,b,\r1.5,−2,\r.25,"1,200.0",\r3,45e-1,\r',
        "a\tb\n1.5\t-2\n0.25\t1 200\n3\t4.5",
        "  a     b\n  1,5  -2\n  0,25 1200\n  3     4,5\n",
        "# a b\n1.5 -2\n0.25 1.2D+03\n# a remark\n3 4.5\n",
        "# a,b\n# a longer remark\n1.5,-2\n0.25,1200\n3,4.5\n",
        "sep=;\nMy title, of 2024\nRate;100\n\na;b\n1.5;-2\n\n0.25;1200\n3;4.5\n\nSource: us\n",
        "a,b\n(mm),[m/s]\n1.5,-2\n0.25,1200\n3,4.5\n",
        ",a,b\n0,1.5,-2\n1,0.25,1200\n2,3,4.5\n",
        '"a" "b"\n"1" 1.5 -2\n"2" 0.25 1200\n"3" 3 4.5\n',
        "Time (s),a,b,mood\n0.00,1.5,-2,ok\n0.03,0.25,1200,bad\n0.07,3,4.5,\nTotal,4.75,1202.5,\n",
        "date,a,b\n31/01/2024,1.5,-2\n01/02/2024,0.25,1200\n02/02/2024,3,4.5\n",
        "when,a,b\n01.02.2024,1.5,-2\n01.03.2024,0.25,1200\n01.04.2024,3,4.5\n",
        'a,b,on\n1.5,-2,"Jan 5, 2024"\n0.25,1200,"Jan 6, 2024"\n3,4.5,"Jan 7, 2024"\n',
        "clock,a,b\n11:30 PM,1.5,-2\n12:00 AM,0.25,1200\n12:30 AM,3,4.5\n",
        "year,month,a,b\n2023,11,1.5,-2\n2023,12,0.25,1200\n2024,1,3,4.5\n",
        "Frame,Sub Frame,a,b\n1,0,1.5,-2\n1,1,0.25,1200\n2,0,3,4.5\n",
        "A long title here\ntime (s)  a  b\n0 1.5 -2\n1 0.25 1200\n2 3 4.5\n",
        "who,a,b\n#1,1.5,-2\n#1,0.25,1200\n#1,3,4.5\n",
        "who,a,b\nAl,1.5,-2\nMax,0.25,1200\nMax,3,4.5\n",
        "gait\nversion=1\nnRows=3\nendheader\ntime\ta\tb\n0\t1.5\t-2\n1\t0.25\t1200\n2\t3\t4.5\n",
    ],
)
def test_one_table_however_it_is_written(read, text):
    recording = read(text)
    assert recording.output_names == ["a", "b"]
    np.testing.assert_array_equal(values(recording), VALUES)
    assert not any("could not" in note for note in recording.notes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    assert read("T (°C),µ\n1,2\n0,5\n", encoding=encoding).output_names == ["T (°C)", "µ"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1.5 -2\n0.25 1200\n3 4.5\n", ["0", "1"]),
        ("0,1\n1.5,-2.0\n0.25,1200.0\n3.0,4.5\n", ["0", "1"]),
        ("A title\n1.5,-2\n0.25,1200\n3,4.5\n", ["0", "1"]),
        ("time,400,410\n0,1.5,-2\n1,0.25,1200\n2,3,4.5\n", ["400", "410"]),
        ("A long title\n1.5 -2\n0.25 1200\n3 4.5\n", ["0", "1"]),
        ("x,x\n1.5,-2\n0.25,1200\n3,4.5\n", ["x", "x (2)"]),
        ("FREQUENCY\t100\nMARKER_NAMES\n1.5\t-2\n0.25\t1200\n3\t4.5\n", ["0", "1"]),
    ],
)
def test_headers_that_name_little(read, text, names):
    recording = read(text)
    assert recording.output_names == names
    np.testing.assert_array_equal(values(recording), VALUES)


EXPORTS = {
    "DeepLabCut": (
        "scorer,net,net,net,net\nbodyparts,A,A,B,B\ncoords,x,y,x,y\n"
        "0,1,2,,\n1,5,6,7,8\n2,4,3,2,1\n",
        ["A.x", "A.y", "B.x", "B.y"],
    ),
    "DeepLabCut, two animals": (
        "scorer,net,net,net,net\nindividuals,1,1,2,2\nbodyparts,A,A,A,A\ncoords,x,y,x,y\n"
        "0,1,2,,\n1,5,6,7,8\n2,4,3,2,1\n",
        ["1.A.x", "1.A.y", "2.A.x", "2.A.y"],
    ),
    "Vicon": (
        "Trajectories\n100\n,,S:A,,S:B,,\nFrame,Sub Frame,X,Y,X,Y\n,,mm,mm,mm,mm\n"
        "7,0,1,2,,\n8,0,5,6,7,8\n9,0,4,3,2,1\n\n",
        ["S:A.X", "S:A.Y", "S:B.X", "S:B.Y"],
    ),
    "OptiTrack": (
        "Format Version,1.23,Take Name,walk,Capture Frame Rate,120.000000,Length Units,Meters\n\n"
        ",Type,Marker,Marker,Marker,Marker\n,Name,A,A,B,B\n,ID,1,1,2,2\n"
        ",,Position,Position,Position,Position\nFrame,Time (Seconds),X,Y,X,Y\n"
        "0,0.000000,1,2,,\n1,0.008333,5,6,7,8\n2,0.016667,4,3,2,1\n",
        ["A.Position.X", "A.Position.Y", "B.Position.X", "B.Position.Y"],
    ),
    "TRC": (
        "PathFileType\t4\t(X/Y/Z)\twalk.trc\nDataRate\tCameraRate\tNumFrames\tNumMarkers\tUnits\n"
        "60.00\t60.00\t3\t2\tmm\nFrame#\tTime\tA\t\tB\t\t\n\t\tX1\tY1\tX2\tY2\t\n\n"
        "1\t0.000\t1\t2\n2\t0.017\t5\t6\t7\t8\t\n3\t0.033\t4\t3\t2\t1\t\n",
        ["A.X1", "A.Y1", "B.X2", "B.Y2"],
    ),
    "pandas": (
        ",A,A,B,B\n,x,y,x,y\nframe,,,,\n0,1,2,,\n1,5,6,7,8\n2,4,3,2,1\n",
        ["A.x", "A.y", "B.x", "B.y"],
    ),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_exports_with_several_header_rows(read, export):
    text, names = EXPORTS[export]
    recording = read(text)
    assert recording.output_names == names
    np.testing.assert_array_equal(values(recording), [[1, 2, NAN, NAN], [5, 6, 7, 8], [4, 3, 2, 1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,oops\n5,6\n7,8\n", "row 3, column 'b' holds 'oops'"),
        ("a,b\noops,2\n3,4\n5,6\n7,8\n", "row 2, column 'a' holds 'oops'"),
        ("a,b\nmm,mm\n#REF!,2\n3,4\n5,6\n", "row 3, column 'a' holds '#REF!'"),
        ("a\n1\n2\n4\noops\n", "row 5, column 'a' holds 'oops'"),
        ("a,b\n1,2 kg\n3,4 kg\n", "row 2, column 'b' holds '2 kg'"),
        ("a,b\n1,2\n-inf,4\n", "row 3, column 'a' is infinite"),
        ("a,b\n1,2\n1e999,4\n", "row 3, column 'a' is infinite"),
        ("t,a\n0,1\n1,5\n2,1\n5,4\n6,0\n", "uneven time steps: row 5, column 't'"),
        ("date,a\n2024-01-01,1\n2024-01-02,5\n2024-01-03,1\n2024-01-09,4\n", "uneven.*row 5"),
        ("time,a\n0,1\n1,5\n0,1\n1,4\n", "goes back at row 4.*--id"),
        ("time,a\n0,1\n,5\n2,1\n", "row 3, column 'time' holds no time"),
        ("a;b\n1,234;5\n2,345;6\n", "row 2, column 'a'.*--decimal"),
        ("a;b\n1,360;2,6\n965;2,1\n", "row 2, column 'a'.*--decimal"),
        ("a\n1,5\n2,25\n3,0\n", "--decimal"),
        ("a b\n1 2\n3\n5 6\n", "row 3 has 1 cells"),
        ("a,b\n1,2\n3,4,5\n5,6\n", "row 3 has more cells"),
        ("trial,a\n1,1\n1,5\n2,1\n2,4\n1,0\n1,3\n", "row 6, column 'trial' returns"),
        ("3,1,4,1,5,9,2,6,5,3,5\n" * 2, "time axis is ambiguous"),
        ("t,a,b\n0,--,--\n1,--,--\n2,1,2\n3,4,3\n4,0,0\n", "row 2, column 'a' holds '--'"),
        ("f\n" + "1\n" * 9 + "\nx,y,z\n" + "1,2,3\n" * 20, "row 2 and again.*row 13"),
        ("a,b\n", "no table of numbers"),
        ("", "empty"),
        ("\x89HDF\r\n\x1a\n\0\0", "not a text table"),
    ],
)
def test_refusals_name_the_cause(read, text, message):
    with pytest.raises(lb.UsageError, match=f"data.csv: .*{message}"):
        read(text)


def test_options_settle_what_a_file_leaves_open(read):
    np.testing.assert_array_equal(values(read("a\n1,5\n2,25\n", decimal=",")), [[1.5], [2.25]])
    np.testing.assert_array_equal(values(read("a;b\n1,234;5\n", decimal=".")), [[1234, 5]])
    coded = read("a,b\n-200.0,?\n1,2\ninf,3\n", missing=[-200, "?", "inf"])
    np.testing.assert_array_equal(values(coded), [[NAN, NAN], [1, 2], [NAN, 3]])
    two_tables = "a,b\n1,2\n4,3\n\nc,d\n5,6\n8,7\n"
    np.testing.assert_array_equal(values(read(two_tables, rows="5:")), [[5, 6], [8, 7]])
    with pytest.raises(lb.UsageError, match=r"row 5.*--rows"):
        read(two_tables)


def test_gaps_in_time_are_filled_or_ignored_on_request(read):
    text = "time,y,u\n0,1,7\n1,5,8\n2,1,\n5,4,9\n"
    filled = read(text, inputs="u", fill_gaps=True)
    np.testing.assert_array_equal(values(filled).ravel(), [1, 5, 1, NAN, NAN, 4])
    np.testing.assert_array_equal(filled.data.inputs.ravel(), [7, 8, 8, 8, 8, 9])
    assert values(read(text, time="none")).shape == (4, 2)
    with pytest.raises(lb.UsageError, match="row 4, column 'u' is missing"):
        read(text, inputs="u", time="none")


@pytest.mark.parametrize("text", ["a,b\n1,2\n,\n3,1\n", "a\n1\n\n3\n", "a b\n1 2\nNaN NA\n3 1\n"])
def test_a_step_with_no_values_keeps_its_place(read, text):
    np.testing.assert_array_equal(values(read(text))[:, 0], [1, NAN, 3])


def test_signals_with_the_names_of_clocks_stay_outputs(read):
    text = "T,steps,reaction time\n13.6,40,0.3\n13.3,0,0.2\n14.9,12,0.4\n11.0,3,0.1\n"
    assert read(text).output_names == ["T", "steps", "reaction time"]


def test_a_first_column_that_rises_evenly_is_a_clock(read):
    rows = "".join(f"{t / 10},{np.sin(t)}\n" for t in range(30))
    assert read(rows).output_names == ["1"]
    assert read(rows, outputs="0,1").output_names == ["0", "1"]
    with pytest.raises(lb.UsageError, match="uneven"):
        read(rows + "9.9,0\n")


def test_roles_by_name_and_pattern(read):
    text = 'n.x,n.p,"a, b",u,v\n1,2,3,4,\n6,5,4,3,2\n'
    recording = read(text, exclude="*.p", inputs=["u"], truth="v")
    assert recording.output_names == ["n.x", "a, b"]
    np.testing.assert_array_equal(recording.truth.ravel(), [NAN, 2])
    assert read(text, outputs="a, b").output_names == ["a, b"]
    assert read(text, outputs='u,"a, b"').output_names == ["u", "a, b"]
    with pytest.raises(lb.UsageError, match=r"did you mean 'n\.x'"):
        read(text, outputs="n.xx")
    with pytest.raises(lb.UsageError, match="both --outputs and --truth"):
        read(text, outputs="u", truth="u")


def test_an_id_column_gives_sequences_even_if_their_rows_are_mixed(read):
    text = "{},time,y\n01,0,1\n1,0,5\n01,1,2\n1,1,6\n01,2,0\n"
    for recording in (read(text.format("mouse"), id="mouse"), read(text.format("Trial ID"))):
        assert recording.ids == ["01", "1"]
        np.testing.assert_array_equal(recording.data.flat[..., 0], [[1, 2, 0], [5, 6, NAN]])


def test_files_are_sequences_whose_columns_are_matched_by_name(tmp_path):
    texts = {"a": "t,x,y\n0,1,2\n1,0,4\n", "b": "t,y,x\n0,6,5\n", "c": "t,x\n0,1\n"}
    texts["d"] = "t,x,y\n0,1,2\n2,0,4\n"
    a, b, c, d = paths = [tmp_path / f"{name}.csv" for name in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_text(text)
    recording = lb.read([a, b], time="t")
    assert recording.ids == ["a", "b"]
    np.testing.assert_array_equal(values(recording), [[1, 2], [0, 4], [5, 6]])
    for files, message in [([a, c], "differ in"), ([a, a], "twice"), ([a, d], "time steps of 2")]:
        with pytest.raises(lb.UsageError, match=message):
            lb.read(files, time="t")


def test_workbooks_with_titles_and_several_sheets(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Rate", 100])

    def add(name, offset):
        sheet = book.create_sheet(name)
        for row in (["A title"], [], [None, None, "left", None, "right"]):
            sheet.append(row)
        sheet.append([None, "Date", "x", "y", "x", "y"])
        for day in range(1, 7):
            sheet.append([None, pd.Timestamp(2024, 1, day), offset + 0.1, day % 2, None, True])
        book.save(tmp_path / "book.xlsx")

    add("one", 1)
    recording = lb.read(tmp_path / "book.xlsx")
    assert recording.output_names == ["left.x", "left.y", "right.x", "right.y"]
    np.testing.assert_array_equal(values(recording)[0], [1.1, 1, NAN, 1])
    add("two", 2)
    with pytest.raises(lb.UsageError, match=r"--sheet.*one \(6 x 5\), two"):
        lb.read(tmp_path / "book.xlsx")
    both = lb.read(tmp_path / "book.xlsx", sheet="one,two")
    assert both.ids == ["book/one", "book/two"]
    np.testing.assert_array_equal(both.data.flat[:, 0, 0], [1.1, 2.1])


def test_frames_and_parquet(tmp_path):
    index = pd.date_range("2024-03-30", periods=3, freq="12h", tz="Europe/Paris")
    frame = pd.DataFrame({"a": [1, None, 3], "b": ["1.5", "2", "NA"], "c": list("xyz")}, index)
    frame = frame.astype({"a": "Int64", "c": "category"})
    frame.to_parquet(tmp_path / "frame.parquet")
    for source in (frame, [frame], tmp_path / "frame.parquet"):
        np.testing.assert_array_equal(values(lb.read(source)), [[1, 1.5], [NAN, 2], [3, NAN]])
    assert lb.read([frame, frame[:2]]).data.lengths.tolist() == [3, 2]
    assert lb.read(frame["a"]).output_names == ["a"]
    with pytest.raises(lb.UsageError, match="goes back"):
        lb.read(frame[::-1])


def test_sizes_past_the_limits_are_refused(tmp_path, read):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(options.MAX_BYTES + 1)
    with pytest.raises(lb.UsageError, match="bytes are over the limit"):
        lb.read(tmp_path / "huge.csv")
    with pytest.raises(lb.UsageError, match="values are over the limit"):
        read("time,y\n0,1\n1,2\n2,0\n3000000000,1\n", fill_gaps=True)
    ragged = pd.DataFrame({"who": np.r_[np.zeros(9000), 1:6000], "y": np.cos(np.arange(14999))})
    with pytest.raises(lb.UsageError, match="padded"):
        lb.read(ragged, id="who")


@given(
    st.lists(
        st.tuples(*[st.floats(-1e9, 1e9) | st.just(NAN)] * 2, st.floats(-1, 1)),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), (" ", "."), ("|", ".")]),
)
def test_what_pandas_writes_is_read_back_exactly(tmp_path_factory, rows, style):
    path = tmp_path_factory.mktemp("round") / "trip.txt"
    pd.DataFrame(rows, columns=list("abc")).to_csv(
        path, sep=style[0], decimal=style[1], na_rep="NaN", index=False
    )
    np.testing.assert_array_equal(values(lb.read(path, outputs="a,b,c", decimal=style[1])), rows)


@pytest.mark.parametrize(
    ("name", "how", "steps", "outputs"),
    [
        ("actuator.mat", {"outputs": "p", "inputs": "u"}, 1024, ["p"]),
        ("ballbeam.dat", {"inputs": "0"}, 1000, ["1"]),
        ("drive.mat", {"outputs": "z1", "inputs": "u1"}, 500, ["z1"]),
        ("dryer.dat", {}, 1000, ["0", "1"]),
        ("gas_furnace.csv", {"inputs": "InputGasRate"}, 296, ["CO2"]),
        ("dataBenchmark.csv", {}, 1024, ["uEst", "uVal", "yEst", "yVal"]),
    ],
)
def test_the_measured_series(name, how, steps, outputs):
    path = Path(os.environ.get("LATENTBENCH_DATA", "absent")) / "sysid" / name
    if not path.exists():
        pytest.skip(f"LATENTBENCH_DATA lacks sysid/{name}")
    summary = lb.read(path, **how).summary()
    assert (summary["steps"], summary["outputs"], summary["missing"]) == (steps, outputs, 0)
