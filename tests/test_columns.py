"""Tables with text, gaps and ids, in CSV, Parquet and Arrow files, against scikit-learn."""

import csv
import datetime
import decimal
import gzip
import json

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest
import xxhash
from safetensors.numpy import load_file, save_file
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.harness import ROOT, accrual, model_bytes, raw_outputs, save_job, sets, train

ROWS = 300
RANDOM = np.random.default_rng(0)


def with_gaps(values, share=0.1):
    return [None if RANDOM.random() < share else value for value in values.tolist()]


PEOPLE = {
    "age": with_gaps(RANDOM.integers(1, 80, ROWS)),
    "port": with_gaps(RANDOM.choice(["Cobh", "Le Havre", "Nîmes, sud"], ROWS)),
    "fare": RANDOM.gamma(2, 20, ROWS).round(2).tolist(),
    "deck": RANDOM.choice([1, 2, 10], ROWS).tolist(),
    "alone": (RANDOM.random(ROWS) < 0.5).tolist(),
}
PEOPLE["lived"] = [
    "yes" if (port == "Cobh") != (age is None) else "no"
    for port, age in zip(PEOPLE["port"], PEOPLE["age"], strict=True)
]
NEW = {
    "age": [30, None, 5, 61],
    "port": ["Cobh", "Oslo", None, "Nîmes, sud"],
    "fare": [7.25, 80.0, None, 12.5],
    "deck": [2, 10, 7, None],
    "alone": [True, False, True, False],
}
JOB = {
    "model": {"layers": [{"linear": {"name": "fc", "out_features": 2}}]},
    "data": {"train": {"path": "rows.*"}, "label": "lived", "categorical": ["deck"]},
    "training": {"slots": 2, "batch_size": 16, "epochs": 3},
    "optimizer": {"lr": 0.3},
}
EMBEDDING = "model.layers=[embedding: {name: ids, dim: 4}, linear: {name: fc, out_features: 2}]"


def write_csv(path, columns, gap="", header=True):
    rows = [
        [gap if cell is None else cell for cell in row]
        for row in zip(*columns.values(), strict=True)
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *rows] if header else rows)
    return path


def write_parquet(path, columns, **options):
    pa.parquet.write_table(pa.table(columns), path, **options)
    return path


def write_ipc(path, columns, new=pa.ipc.new_file, **options):
    table = pa.table(columns)
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=70)


def typed(columns, **types):
    return {
        name: pa.array(cells).cast(types[name]) if name in types else cells
        for name, cells in columns.items()
    }


def job_on(folder, columns, **options):
    job = save_job(folder, JOB)
    write_csv(folder / "rows.csv", columns, **options)
    return job


def refusal(job, *settings):
    return accrual("check", job, *sets(*settings), code=2).stderr


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    train(job_on(folder, PEOPLE), folder / "out")
    return folder / "out"


def expected_inputs(columns, fitted=PEOPLE):
    def numbers(name):
        fit, new = (np.array(table[name], float)[:, None] for table in (fitted, columns))
        imputer = SimpleImputer().fit(fit)
        scaled = StandardScaler().fit(imputer.transform(fit)).transform(imputer.transform(new))
        return np.c_[scaled, np.isnan(new)] if np.isnan(fit).any() else scaled

    def one_hot(name, gap):
        fit, new = ([[gap if c is None else c] for c in t[name]] for t in (fitted, columns))
        return OneHotEncoder(handle_unknown="ignore").fit(fit).transform(new).toarray()

    parts = numbers("age"), one_hot("port", ""), numbers("fare"), one_hot("deck", -1)
    return np.hstack([*parts, numbers("alone")])


def linear(out, inputs):
    weights = load_file(out / "model.safetensors")
    return inputs @ weights["fc.weight"].T + weights["fc.bias"]


@pytest.mark.parametrize("columns", [PEOPLE, NEW], ids=["training rows", "new values and gaps"])
@pytest.mark.parametrize("write", [write_csv, write_parquet])
def test_rows_become_scikit_learns_inputs(tmp_path, people, columns, write):
    path = write(tmp_path / "new", dict(reversed(columns.items())))
    expected = linear(people, expected_inputs(columns))
    np.testing.assert_allclose(raw_outputs(people, path), expected, atol=1e-5)


def test_what_is_new_to_the_model_is_named(tmp_path, people):
    log = accrual("predict", people, write_csv(tmp_path / "new.csv", NEW)).stderr
    assert "row 3, column 2 ('port'): 'Oslo' is new to the model, which sees none of its" in log
    assert (
        "row 4, column 3 ('fare'): a gap is new to the model, which sees the training mean" in log
    )
    assert "'age'" not in log


def pandas_like(path):
    """Integers with gaps are floats, text is a dictionary, and an index comes last."""
    columns = typed(PEOPLE, age=pa.float64(), deck=pa.float32())
    columns["age"] = columns["age"].fill_null(np.nan)
    columns["port"] = pa.array(PEOPLE["port"]).dictionary_encode()
    write_parquet(path, {**columns, "__index_level_0__": np.arange(ROWS) * 3})


def in_parts(path):
    for name, rows in [("0", slice(0)), ("1", slice(100)), ("2", slice(100, 200))]:
        write_parquet(path.with_suffix(f".{name}"), pa.table(PEOPLE)[rows])
    write_csv(path.with_suffix(".3"), {name: PEOPLE[name][200:] for name in reversed(PEOPLE)})


def gzipped(path):
    path.write_bytes(gzip.compress(write_parquet(path, PEOPLE).read_bytes()))


OTHER_TYPES = typed(
    {**PEOPLE, "fare": [decimal.Decimal(str(fare)) for fare in PEOPLE["fare"]]},
    age=pa.uint8(),
    port=pa.string_view(),
    deck=pa.uint64(),
    lived=pa.large_binary(),
)
TWINS = {
    "Parquet": lambda path: write_parquet(path, PEOPLE),
    "Parquet in groups": lambda p: write_parquet(p, PEOPLE, row_group_size=7, compression="zstd"),
    "Parquet from pandas": pandas_like,
    "Parquet, gzipped": gzipped,
    "parts, one of them empty": in_parts,
    "an Arrow file": lambda path: write_ipc(path, PEOPLE, compression="lz4"),
    "an Arrow stream": lambda path: write_ipc(path, PEOPLE, pa.ipc.new_stream),
    "other types": lambda path: write_ipc(path, OTHER_TYPES),
    "Feather": lambda path: pa.feather.write_feather(pa.table(PEOPLE), path),
    "Feather 1": lambda path: pa.feather.write_feather(pa.table(PEOPLE), path, version=1),
    "Arrow's CSV": lambda path: pa.csv.write_csv(pa.table(PEOPLE), path),
    "NA": lambda path: write_csv(path, PEOPLE, gap="NA"),
    "question marks": lambda path: write_csv(path, PEOPLE, gap=" ?"),
    "5.0 for 5": lambda path: write_csv(path, {**PEOPLE, "deck": [*map(float, PEOPLE["deck"])]}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*[Ff]eather")
@pytest.mark.parametrize("twin", TWINS)
def test_a_twin_gives_the_same_bytes(tmp_path, people, twin):
    TWINS[twin](tmp_path / "rows.data")
    train(save_job(tmp_path, JOB), tmp_path / "out")
    assert model_bytes(tmp_path / "out") == model_bytes(people)


def test_a_given_input_no_header_and_more_servers_change_nothing(tmp_path, people):
    job = job_on(tmp_path, PEOPLE, header=False)
    settings = sets("data.label=-1", "data.categorical=4")
    train(job, tmp_path / "given", *settings, *sets("model.input=[11]"))
    train(job, tmp_path / "shards", *settings, "--servers", 2, "--workers", 2)
    assert (
        model_bytes(tmp_path / "given") == model_bytes(tmp_path / "shards") == model_bytes(people)
    )
    new = write_csv(tmp_path / "new.csv", NEW, header=False)
    expected = linear(people, expected_inputs(NEW))
    np.testing.assert_allclose(raw_outputs(tmp_path / "shards", new), expected, atol=1e-5)


def test_columns_are_counted_from_the_end_without_an_appended_index(tmp_path, people):
    index = {"__index_level_0__": [0, 1] * 150, "__index_level_1__": np.arange(ROWS) * 3}
    write_parquet(tmp_path / "rows.parquet", {**PEOPLE, **index})
    train(save_job(tmp_path, JOB), tmp_path / "out", *sets("data.label=-1", "data.categorical=-3"))
    assert model_bytes(tmp_path / "out") == model_bytes(people)


def test_a_folder_of_parts_is_one_table(tmp_path, people):
    folder = tmp_path / "rows.parquet"
    (folder / "_temporary").mkdir(parents=True)
    for part in (2, 0, 1):
        name = f"part-0000{part}-5f1c-c000.snappy.parquet"
        write_parquet(folder / name, pa.table(PEOPLE)[100 * part : 100 * (part + 1)])
        (folder / f".{name}.crc").write_bytes(b"crc\0")
    for name in ("_SUCCESS", "._SUCCESS.crc", "part-00003"):
        (folder / name).touch()
    job = save_job(tmp_path, JOB)
    train(job, tmp_path / "out", *sets("data.train.path=rows.parquet"))
    assert model_bytes(tmp_path / "out") == model_bytes(people)
    expected = linear(people, expected_inputs(PEOPLE))
    np.testing.assert_allclose(raw_outputs(people, folder), expected, atol=1e-5)
    write_parquet(folder / "test.parquet", PEOPLE)
    assert "use a pattern such as FOLDER/*.parquet" in refusal(job)


def test_an_empty_last_column_without_a_header_shifts_nothing(tmp_path):
    columns = {"lived": [0, 1] * 150, "fare": PEOPLE["fare"], "age": [*PEOPLE["age"][:-1], None]}
    last = {name: cells[-1:] for name, cells in columns.items()}
    job, out = save_job(tmp_path, JOB), tmp_path / "out"
    write_csv(tmp_path / "rows.1", {n: cells[:-1] for n, cells in columns.items()}, header=False)
    new = write_csv(tmp_path / "rows.2", last, header=False)
    train(job, out, *sets("data.label=1", "data.categorical=null"))
    assert accrual("eval", out, "--data", new).stdout.startswith("1 ")
    fare = last["fare"][0]
    twin = {"fare": [fare], "age": [None], "__index_level_0__": [9]}
    expected = raw_outputs(out, write_parquet(tmp_path / "new.parquet", twin))
    for line in (f"1,{fare},NA", f"1,{fare},NA,", f"{fare},"):
        new.write_text(line + "\n")
        np.testing.assert_array_equal(raw_outputs(out, new), expected, line)
    # Each is also a fare of 1 and an age, with delimiters after them.
    for line in (f"1,{fare},", f"1,{fare},,"):
        new.write_text(line + "\n")
        assert "or write NA in the last column" in accrual("predict", out, new, code=2).stderr


@pytest.mark.parametrize("classes", [["no", "yes"], [0, 1], [3, 5]], ids=str)
def test_the_cells_tell_a_last_delimiter_from_a_label_and_gaps(tmp_path, classes):
    columns = {"lived": classes * 150, "fare": PEOPLE["fare"], "age": PEOPLE["age"]}
    write_csv(tmp_path / "rows.csv", columns, header=False)
    out, new = tmp_path / "out", tmp_path / "new.csv"
    train(save_job(tmp_path, JOB), out, *sets("data.label=1", "data.categorical=null"))

    def outputs(text):
        new.write_text(text)
        return raw_outputs(out, new).tolist()

    expected = outputs("7.25,30\n80,5\n")
    assert outputs("7.25,30,\n80,5,\n") == outputs("7.25,30,,\n80,5,,\n") == expected
    assert "label" not in accrual("predict", out, new).stderr
    # Only a row far below shows that the last column is one.
    late = outputs("8,7.25,\n9,7.25,\n" * 100 + "8,80,5\n")
    assert late == outputs("7.25,NA\n" * 200 + "80,5\n")

    labelled = "{},7.25,\n{},80,\n".format(*classes)
    if classes[0] == "no":
        assert outputs(labelled) == outputs("7.25,NA\n80,NA\n")
    else:
        for text in (labelled, "-1,7.25,\n-1,80,\n"):
            new.write_text(text)
            error = accrual("predict", out, new, code=2).stderr
            assert "it may have 2 columns, or 3 with the label and gaps in the last" in error


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("names", [["age"], ["age", "fare"]], ids=["one column", "two"])
def test_a_row_of_gaps_gets_a_prediction_unless_it_pads_the_end(tmp_path, names, header):
    out = tmp_path / "out"
    job = job_on(tmp_path, {name: PEOPLE[name] for name in [*names, "lived"]})
    train(job, out, *sets("data.categorical=null"))
    cells = [None, 30, *[None] * 5000, 61]
    expected = raw_outputs(out, write_parquet(tmp_path / "twin", dict.fromkeys(names, cells)))
    padded = [*cells, None, None]
    new = write_csv(tmp_path / "new.csv", dict.fromkeys(names, padded), header=header)
    np.testing.assert_array_equal(raw_outputs(out, new), expected)
    assert "2 blank row(s) get no prediction" in accrual("predict", out, new).stderr


def test_a_run_of_the_first_rules_still_skips_rows_of_gaps(tmp_path):
    folder = ROOT / "tests/rules-0/table"
    lines = (folder / "rows.csv").read_text().splitlines()
    lines.insert(3, "," * lines[0].count(","))
    (tmp_path / "new.csv").write_text("\n".join(lines))
    result = accrual("predict", folder / "run", tmp_path / "new.csv")
    assert result.stdout == accrual("predict", folder / "run", folder / "rows.csv").stdout
    assert "1 blank row(s) get no prediction, such as row 4" in result.stderr


def test_the_mean_in_the_gaps_is_that_of_the_training_rows_with_all_its_digits(tmp_path):
    seconds = with_gaps(1_700_000_000 + RANDOM.integers(0, 60, ROWS))
    job = job_on(tmp_path, {**PEOPLE, "age": seconds})
    train(job, tmp_path / "out", *sets("data.validation_split=0.5"))
    found = json.loads((tmp_path / "out/model-info.json").read_text())["preprocessing"]
    # The standardization's mean, which is of the filled training rows, is the same only then.
    assert found["fill"][0] == pytest.approx(found["mean"][0], abs=1e-3, rel=0)
    assert 1e-2 < abs(found["fill"][0] - np.nanmean(np.array(seconds, float))) < 5


def test_rows_without_a_label_are_counted_and_left_out(tmp_path, people):
    extra = {**{name: cells[:3] for name, cells in NEW.items()}, "lived": [None, "?", "NA"]}
    columns = {name: [*PEOPLE[name][:9], *extra[name], *PEOPLE[name][9:]] for name in PEOPLE}
    job = job_on(tmp_path, columns)
    assert "300 rows (3 more have no label, and are left out)" in accrual("check", job).stdout
    log = accrual("train", job, "--out", tmp_path / "out").stderr
    assert "3 row(s) have no label" in log
    assert model_bytes(tmp_path / "out") == model_bytes(people)
    assert accrual("eval", people, "--data", tmp_path / "rows.csv").stdout.startswith("300 ")
    assert len(raw_outputs(people, tmp_path / "rows.csv")) == 303


def test_na_is_a_class_if_the_model_has_an_output_for_it(tmp_path):
    job = job_on(tmp_path, {**PEOPLE, "lived": ["EU", "NA", "AS"] * 100})
    three = "model.layers.0.linear.out_features=3"
    assert "classes: 'AS', 'EU', 'NA'" in accrual("check", job, *sets(three)).stdout
    assert "100 more have no label" in accrual("check", job).stdout
    train(job, tmp_path / "out", *sets(three))
    assert accrual("eval", tmp_path / "out", "--data", tmp_path / "rows.csv").stdout[:4] == "300 "


def test_check_shows_what_became_of_each_column(tmp_path):
    job = job_on(tmp_path, {"Id": range(ROWS), **PEOPLE})
    lines = [" ".join(line.split()) for line in accrual("check", job).stdout.splitlines()]
    mean = np.nanmean(np.array(PEOPLE["age"], float))
    assert lines[-6:] == [
        "'Id' 1 0, since it only numbers the rows",
        f"'age' 2-3 a number, with its mean {mean:.6g} in the gaps, and an indicator of those",
        "'port' 4-7 one-hot: 'Cobh', 'Le Havre', 'Nîmes, sud' and a gap",
        "'fare' 8 a number",
        "'deck' 9-11 one-hot: '1', '2', '10'",
        "'alone' 12 a number",
    ]
    shown = " ".join(accrual("check", job, *sets(EMBEDDING)).stdout.split())
    assert "input [5] embedding [13] 2 table(s) 'ids' of 4 floats a row" in shown
    assert "'port' a row of the embedding" in shown


def test_an_id_after_categories_is_the_one_that_is_left_out(tmp_path):
    job = job_on(tmp_path, {**PEOPLE, "row": range(ROWS)})
    train(job, tmp_path / "out")
    expected = linear(tmp_path / "out", np.c_[expected_inputs(NEW), np.zeros(4)])
    new = write_csv(tmp_path / "new.csv", NEW)
    np.testing.assert_allclose(raw_outputs(tmp_path / "out", new), expected, atol=1e-5)


def changed(name, **cells):
    return [cells.get(f"row{row + 2}", cell) for row, cell in enumerate(PEOPLE[name])]


def test_check_reports_all_faults_in_one_run(tmp_path):
    columns = {
        **PEOPLE,
        "age": changed("age", row5="2O", row9="4 1"),
        "name": [f"Mr {row}" for row in range(ROWS)],
        "notes": [None] * ROWS,
    }
    job = job_on(tmp_path, columns)
    with (tmp_path / "rows.csv").open("a") as file:
        file.write("1,2\n")
    write_csv(
        tmp_path / "held.csv", {**columns, "age": PEOPLE["age"], "fare": changed("fare", row3="x")}
    )
    lines = refusal(job, "data.validation.path=held.csv", "model.init=none").splitlines()
    expected = [
        "rows.csv: row 302: has 2 cell(s)",
        "row 5, column 1 ('age'): '2O' is not a plain, finite number",
        "column 7 ('name') has over 100 different values",
        "column 8 ('notes') is empty in every row",
        "held.csv: row 3, column 3 ('fare'): 'x' is not",
        "model.init",
        "found 6 faults",
    ]
    assert len(lines) == len(expected), lines
    assert all(part in line for part, line in zip(expected, lines, strict=True)), lines
    assert "(1 later cell is at fault too)" in lines[1]


NOT_QUITE_NUMBERS = {
    "a typo": changed("deck", row200="l0"),
    "a word for most gaps": [row if row % 4 == 0 else "-" for row in range(ROWS)],
    "prices": [f"${deck}.50" for deck in PEOPLE["deck"]],
    "thousands": [f"{deck},000.5" for deck in PEOPLE["deck"]],
}


@pytest.mark.parametrize("settings", [[], [EMBEDDING]], ids=["one-hot", "embedding"])
@pytest.mark.parametrize("kind", NOT_QUITE_NUMBERS)
def test_numbers_never_become_categories_in_silence(tmp_path, kind, settings):
    job = job_on(tmp_path, {**PEOPLE, "deck": NOT_QUITE_NUMBERS[kind]})
    error = refusal(job, "data.categorical=null", *settings)
    assert "column 4 ('deck'): '" in error
    assert "list the column in data.categorical" in error
    accrual("check", job, *sets(*settings))


def test_codes_that_are_often_digits_are_text(tmp_path):
    tickets = [f"PC {row}" if row % 4 == 0 else row for row in range(ROWS)]
    job = job_on(tmp_path, {**PEOPLE, "ticket": tickets})
    assert "('ticket') has over 100 different values" in refusal(job)
    assert "3 table(s)" in accrual("check", job, *sets(EMBEDDING)).stdout


def test_a_column_is_judged_by_all_of_its_rows(tmp_path):
    late = [None] * 5000 + ["a", "b"] * 500
    early = ["a", "b"] * 2100 + ["7"] * 1800
    columns = {"late": late, "early": early, "lived": [0, 1] * 3000}
    job = job_on(tmp_path, columns)
    shown = accrual("check", job, *sets("data.categorical=null")).stdout
    assert "one-hot: 'a', 'b' and a gap" in shown
    assert "one-hot: 'a', 'b', '7'" in shown
    job_on(tmp_path, {name: [*cells, *[1] * 6000] for name, cells in columns.items()})
    assert "row 2, column 2 ('early'): 'a' is not" in refusal(job, "data.categorical=late")


def test_a_table_of_only_text_must_say_whether_it_has_a_header(tmp_path):
    job = job_on(
        tmp_path, {"lived": ["e", "p"] * 9, "a": [*"xyz"] * 6, "b": [*"uv"] * 9}, header=False
    )
    settings = ["data.label=1", "data.categorical=null"]
    assert "row 1: may be a header, or data" in refusal(job, *settings)
    assert "train: 18 rows" in accrual("check", job, *sets(*settings, "data.header=false")).stdout


def test_numbers_that_may_be_ids_get_a_warning(tmp_path):
    write_parquet(
        tmp_path / "rows.parquet",
        {**PEOPLE, "user_id": PEOPLE["deck"], "zip": ["02134", "10001"] * 150},
    )
    job = save_job(tmp_path, JOB)
    log = accrual("check", job).stderr
    assert "('user_id') is named as an id is, but holds numbers" in log
    assert "('zip') is text, but holds numbers" in log
    settled = accrual("check", job, *sets("data.categorical=zip", "data.keep=user_id"))
    assert not settled.stderr
    assert "one-hot: '02134', '10001'" in settled.stdout


@pytest.mark.parametrize("other", ["COBH", "Cobh.", "\N{FULLWIDTH LATIN CAPITAL LETTER C}obh"])
def test_categories_that_look_alike_get_a_warning(tmp_path, other):
    result = accrual("check", job_on(tmp_path, {**PEOPLE, "port": changed("port", row301=other)}))
    assert f"('port') has both 'Cobh' and '{other}'" in result.stderr


def test_the_faults_of_a_wide_table_are_cut_short(tmp_path):
    columns = {**PEOPLE, **{f"x{i}": changed("fare", row2="x") for i in range(500)}}
    lines = refusal(job_on(tmp_path, columns)).splitlines()
    assert 20 < len(lines) < 200
    assert "there are more; mend these" in lines[-2]


def test_an_id_that_has_lost_digits_is_refused(tmp_path):
    write_parquet(tmp_path / "rows.parquet", {**PEOPLE, "deck": [2.0**60, None] * 150})
    error = refusal(save_job(tmp_path, JOB), EMBEDDING)
    assert "row 1, column 4 ('deck')" in error
    assert "store the column as integers or as text" in error


def test_ids_with_exponents_are_their_numbers_unless_they_have_lost_digits(tmp_path):
    job = job_on(tmp_path, {**PEOPLE, "deck": ["1.2345678E7", "1e+05", "100000"] * 100})
    assert "one-hot: '100000', '12345678'\n" in accrual("check", job).stdout
    job_on(tmp_path, {**PEOPLE, "deck": [1.2345678901234568e17, None] * 150})
    assert "('deck'): '1.2345678901234568e+17' is too large an id" in refusal(job, EMBEDDING)
    (tmp_path / "rows.csv").unlink()
    decimals = pa.array([0, 7] * 150, pa.decimal128(38, 10))
    write_parquet(tmp_path / "rows.parquet", {**PEOPLE, "deck": decimals})
    assert "one-hot: '0', '7'\n" in accrual("check", job).stdout


def test_a_timestamp_means_the_same_in_any_unit_and_in_an_export(tmp_path):
    times = ["2024-01-01", "2024-01-01 10:30:00", "2024-01-02 00:00:00.250"] * 100
    columns = {"day": times, "fare": PEOPLE["fare"], "lived": ["2025-01-01", "2025-02-01"] * 150}
    out, rows = tmp_path / "out", tmp_path / "rows.csv"
    train(job_on(tmp_path, columns), out, *sets("data.categorical=null"))
    expected, score = raw_outputs(out, rows), accrual("eval", out, "--data", rows).stdout
    for unit, zone in [("ms", None), ("us", "UTC"), ("ns", None)]:
        stamps = {
            name: pa.array(columns[name]).cast(pa.timestamp(unit)).cast(pa.timestamp(unit, zone))
            for name in ("day", "lived")
        }
        twin = write_parquet(tmp_path / "twin", {**columns, **stamps})
        np.testing.assert_array_equal(raw_outputs(out, twin), expected)
        assert accrual("eval", out, "--data", twin).stdout == score
    for days in (stamps["day"].to_numpy(), [*map(datetime.datetime.fromisoformat, times)]):
        np.testing.assert_allclose(exported(out, {**columns, "day": days}), expected, atol=1e-5)


def test_only_the_columns_that_are_read_need_a_plain_type(tmp_path, people):
    nested = {"tags": [[1, 2]] * ROWS, "place": [{"x": 1, "y": 2}] * ROWS}
    day = [datetime.date(2024, 1, 1 + row % 2) for row in range(ROWS)]
    write_parquet(tmp_path / "rows.parquet", {**nested, **PEOPLE, "day": day})
    job = save_job(tmp_path, JOB)
    error = refusal(job)
    assert "column 1 ('tags'): holds a list in each row" in error
    assert "column 2 ('place'): holds a struct" in error
    shown = accrual("check", job, *sets("data.ignore=[tags, place]")).stdout
    assert "one-hot: '2024-01-01', '2024-01-02'" in shown
    train(job, tmp_path / "out", *sets("data.ignore=[tags, place, day]"))
    assert model_bytes(tmp_path / "out") == model_bytes(people)


@pytest.mark.parametrize("twin", ["Parquet", "an Arrow file", "an Arrow stream"])
def test_a_truncated_file_is_refused(tmp_path, twin):
    path = tmp_path / "rows.data"
    TWINS[twin](path)
    path.write_bytes(path.read_bytes()[:-100])
    assert "rows.data: cannot be read as " in refusal(save_job(tmp_path, JOB))


WRONG = {
    "whose categories and gaps make 11 inputs, but model.input is [5]": ["model.input=[5]"],
    "make 4 inputs beside those of the embedding, but model.input is [5]": [
        EMBEDDING,
        "model.input=[5]",
    ],
    "in_features is 5, but the input has 11": ["model.layers.0.linear.in_features=5"],
    "has no column 'dek', 'x', which data.categorical names": ["data.categorical=[dek, x]"],
    "is no feature; remove it from data.categorical": ["data.categorical=lived"],
    "no categorical column to embed": [EMBEDDING, "data.categorical=null", "data.ignore=port"],
    "must be the first layer": ["model.layers=[relu, embedding: {dim: 2}]"],
    "only the embedding may read the input": [
        "model.layers=[embedding: {name: e, dim: 2}, concat: {inputs: [e, input]}]"
    ],
    "tables.idz: the model has no such table": [EMBEDDING, "tables={idz: {min_count: 2}}"],
    "is no table (CSV, Parquet or Arrow), so the job needs": ["data.train.path=x.npz"],
    "and an embedding layer reads a table's": [EMBEDDING, "data.train.path=x.npz"],
    "so it has no columns for data.categorical": ["model.input=[2]", "data.train.path=x.npz"],
}


@pytest.mark.parametrize("message", WRONG)
def test_a_job_that_does_not_fit_its_table_is_refused(tmp_path, message):
    np.savez(tmp_path / "x.npz", x=np.eye(2), y=[0, 1])
    assert message in refusal(job_on(tmp_path, PEOPLE), *WRONG[message])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.layers.0.linear.in_features=5", "in_features is 5, but the input has 11"),
        ("model.init=other.safetensors", "fc.weight"),
    ],
)
def test_training_ends_if_the_model_does_not_fit_the_columns(tmp_path, setting, message):
    weights = {"fc.weight": np.zeros((2, 5), "f4"), "fc.bias": np.zeros(2, "f4")}
    save_file(weights, tmp_path / "other.safetensors")
    job = job_on(tmp_path, PEOPLE)
    assert (
        message in accrual("train", job, "--out", tmp_path / "out", *sets(setting), code=2).stderr
    )


def test_a_run_goes_on_on_other_shards_and_not_on_other_categories(tmp_path, people):
    job, out = job_on(tmp_path, PEOPLE), tmp_path / "out"
    train(job, out, "--servers", 2, *sets("training.epochs=1"))
    train(job, out)
    assert model_bytes(out) == model_bytes(people)
    assert "already finished" in accrual("train", job, "--out", out).stderr
    job_on(tmp_path, {**PEOPLE, "port": [port and port.upper() for port in PEOPLE["port"]]})
    error = accrual("train", job, "--out", out, *sets("training.epochs=4"), code=2).stderr
    assert "data.train differs from the data that the run began on" in error


def test_model_init_fits_a_model_that_follows_its_table(tmp_path, people):
    settings = sets(f"model.init={people / 'model.safetensors'}", "optimizer.lr=0")
    train(job_on(tmp_path, PEOPLE), tmp_path / "out", *settings)
    assert model_bytes(tmp_path / "out") == model_bytes(people)


def test_resume_from_keeps_the_inputs_whichever_values_the_new_rows_have(tmp_path, people):
    later = {**PEOPLE, "port": ["Le Havre", "Oslo"] * 150, "age": [20, 40, 30] * 100}
    job, out = job_on(tmp_path, later), tmp_path / "out"
    for epochs in (4, 5):
        train(job, out, "--resume-from", people, *sets(f"training.epochs={epochs}"))
    before, after = (load_file(run / "model.safetensors")["fc.weight"] for run in (people, out))
    # The age's indicator, and all ports but Le Havre, are never 1 now.
    assert np.flatnonzero((before == after).all(0)).tolist() == [1, 2, 3, 5]
    settings = sets("training.epochs=4", "data.categorical=[deck, age]")
    error = accrual(
        "train", job, "--out", tmp_path / "other", "--resume-from", people, *settings, code=2
    )
    assert "the table's columns become other inputs than in that run" in error.stderr


def exported(out, columns, gap=""):
    """What the run's export gives for these columns, which it names itself."""
    path = out.parent / "model.onnx"
    accrual("export", out, path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = session.get_modelmeta().custom_metadata_map
    feed = {}
    for port in session.get_inputs():
        listed = json.loads(names["columns" if port.name == "input" else port.name])
        rows = list(zip(*(columns[name] for name in listed), strict=True))
        if port.name == "input":
            feed["input"] = np.array(rows, "f8" if "double" in port.type else "f4")
        elif port.name == "keys":
            feed["keys"] = np.array([[*map(key_of, row)] for row in rows], "i8")
        else:
            feed["categories"] = np.array([[gap if c is None else str(c) for c in r] for r in rows])
    return session.run(None, feed)[0]


def key_of(cell):
    """As docs/data.md gives it."""
    if isinstance(cell, int):
        return cell
    return int.from_bytes(xxhash.xxh3_64_digest((cell or "").encode()), signed=True)


def test_an_export_treats_new_rows_alike(people):
    expected = linear(people, expected_inputs(NEW))
    np.testing.assert_allclose(exported(people, NEW), expected, atol=1e-5)
    spelled = {**NEW, "deck": [deck and float(deck) for deck in NEW["deck"]]}
    np.testing.assert_allclose(exported(people, spelled, gap="nan"), expected, atol=1e-5)


EXPORTS = {
    "only numbers, without gaps": ["data.ignore=[age, port]", "data.categorical=null"],
    "only categories": ["data.ignore=[age, fare]", "data.categorical=[deck, alone]"],
    "large numbers": [],
    "an input that is not flat": [
        "model={input: [1, 11], layers: [flatten, linear: {out_features: 2}]}"
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPORTS)
def test_an_export_gives_what_predict_gives(tmp_path, kind):
    offset = 1_700_000_000 if kind == "large numbers" else 0
    old, new = ({**t, "age": [age and age + offset for age in t["age"]]} for t in (PEOPLE, NEW))
    out = tmp_path / "out"
    train(job_on(tmp_path, old), out, *sets(*EXPORTS[kind]))
    expected = raw_outputs(out, write_csv(tmp_path / "new.csv", new))
    np.testing.assert_allclose(exported(out, new), expected, atol=1e-5)


CLICKS = {
    "user": (2**62 + RANDOM.integers(0, 20, ROWS)).tolist(),
    "price": PEOPLE["age"],
    "port": PEOPLE["port"],
    "lived": PEOPLE["lived"],
}
NEW_CLICKS = {"user": [2**62, 2**62 + 1, -5, None], "price": NEW["age"], "port": NEW["port"]}


def test_embedded_twins_give_the_same_rows(tmp_path):
    settings = sets(EMBEDDING, "data.categorical=user")
    for write in (write_csv, write_parquet):
        job = save_job(tmp_path / write.__name__, JOB)
        write(job.parent / "rows.data", CLICKS)
        train(job, job.parent / "out", *settings)
    text, parquet = (
        {path.relative_to(out): path.read_bytes() for path in out.glob("**/*.safetensors")}
        for out in (tmp_path / "write_csv/out", tmp_path / "write_parquet/out")
    )
    assert text == parquet
    keys = {
        key
        for path in (tmp_path / "write_csv/out/tables").glob("**/*.safetensors")
        for key in load_file(path)["keys"].tolist()
    }
    assert keys == {*map(key_of, CLICKS["user"] + CLICKS["port"])}


EMBEDDED = {
    "beside numbers": [],
    "alone": ["data.ignore=price"],
    "without any row": ["tables={ids: {min_count: 100000}}"],
    "as the only layer": ["data.ignore=price", "model.layers=[embedding: {dim: 1}]"],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", EMBEDDED)
def test_an_export_holds_an_embeddings_rows(tmp_path, kind):
    out = tmp_path / "out"
    train(job_on(tmp_path, CLICKS), out, *sets(EMBEDDING, "data.categorical=user", *EMBEDDED[kind]))
    expected = raw_outputs(out, write_csv(tmp_path / "new.csv", NEW_CLICKS))
    np.testing.assert_allclose(exported(out, NEW_CLICKS), expected, atol=1e-5)
    if kind == "as the only layer":
        assert (expected != 0).tolist() == [[1, 1], [1, 0], [0, 1], [0, 1]]
