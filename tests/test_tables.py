"""Tables as people save them, against scikit-learn's copy of a real one."""

import csv
import gzip
import io
import json
import re
import resource

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file
from sklearn.datasets import load_diabetes, load_wine
from sklearn.preprocessing import StandardScaler

from tests.harness import accrual, model_bytes, raw_outputs, save_job, sets, summary, train

WINE = load_wine()
NAMES = ["barolo", "grignolino, dry", "nebbiolo d'été"]
HEADER = [*WINE.feature_names, "kind"]
ROWS = [[*map(str, x.tolist()), NAMES[y]] for x, y in zip(WINE.data, WINE.target, strict=True)]
JOB = {
    "model": {"input": [13], "layers": [{"linear": {"name": "fc", "out_features": 3}}]},
    "data": {"train": {"path": "wine.csv"}, "label": "kind", "validation_split": 0.2},
    "training": {"slots": 1, "batch_size": 16, "epochs": 3},
    "optimizer": {"lr": 0.1},
}


def text(rows=(HEADER, *ROWS), **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **options}).writerows(rows)
    return file.getvalue()


def with_commas(rows):
    return [[*(cell.replace(".", ",") for cell in row[:-1]), row[-1]] for row in rows]


def job_on(folder, content):
    path = save_job(folder, JOB)
    (folder / "wine.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    assert train(job_on(folder, text()), folder / "out")["validation_accuracy"] > 0.9
    return folder / "out"


SAVED = {
    "byte-order mark and CRLF": text(lineterminator="\r\n").encode("utf-8-sig"),
    "CR, and none at the end": text(lineterminator="\r").rstrip(),
    "UTF-16 with tabs": text(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16 without a mark": text().encode("utf-16-be"),
    "UTF-32": text().encode("utf-32"),
    "Windows-1252": text().encode("cp1252"),
    "semicolons and decimal commas": text(with_commas([HEADER, *ROWS]), delimiter=";"),
    "quoted decimal commas": text(with_commas([HEADER, *ROWS])),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "bars": text(delimiter="|"),
    "spaces": text(delimiter=" ").replace(" 1", "   1"),
    "blanks around cells": text([[f" {cell} " for cell in row] for row in [HEADER, *ROWS]]),
    "blank rows": text([[], HEADER, [], *ROWS[:9], [""] * 14, [" "], *ROWS[9:], [], []]),
    "a title": text([["Wines of Piedmont"], ["Samples", "178", "Kinds", "3"], [], HEADER, *ROWS]),
    "a padded title": text([["Wines"] + [""] * 13, HEADER, *ROWS], delimiter=";"),
    "Excel's hint": "sep=;\n" + text(delimiter=";"),
    "upper case": text([[name.upper() for name in HEADER], *ROWS]),
    "the label first": text([[row[-1], *row[:-1]] for row in [HEADER, *ROWS]]),
    "a row index": text([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "a last delimiter": text([[*row, ""] for row in [HEADER, *ROWS]]),
    "exponents": text([HEADER, *([*(f"{float(c):+.16E}" for c in r[:-1]), r[-1]] for r in ROWS)]),
    "gzip": gzip.compress(text().encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_gives_the_clean_files_model(tmp_path, clean, way):
    train(job_on(tmp_path, SAVED[way]), tmp_path / "out")
    assert model_bytes(tmp_path / "out") == model_bytes(clean)
    assert set(accrual("predict", tmp_path / "out", tmp_path / "wine.csv").stdout.splitlines()) == {
        "barolo",
        '"grignolino, dry"',
        "nebbiolo d'été",
    }


def test_several_files_without_a_header_or_in_another_order(tmp_path, clean):
    job = job_on(tmp_path, text(ROWS))
    train(job, tmp_path / "bare", *sets("data.label=-1"))
    assert model_bytes(tmp_path / "bare") == model_bytes(clean)
    notes = [[*row, 'a "long"\nnote'] for row in ROWS[:100]]
    (tmp_path / "part-1.csv").write_text(text([[*HEADER, "note"], *notes]))
    (tmp_path / "part-2.csv").write_text(text(row[::-1] for row in [HEADER, *ROWS[100:]]))
    train(job, tmp_path / "parts", *sets("data.train.path=part-*.csv", "data.ignore=note"))
    assert model_bytes(tmp_path / "parts") == model_bytes(clean)


def changed(row, column, cell):
    rows = [list(cells) for cells in [HEADER, *ROWS]]
    rows[row - 1][column - 1] = cell
    return text(rows)


DAMAGED = {
    "gaps make 14 inputs, but model.input is [13]": changed(7, 3, ""),
    "no row has a label": text([HEADER, *([*row[:-1], ""] for row in ROWS)]),
    "row 2, column 1 ('alcohol'): 'high' is not a plain": changed(2, 1, "high"),
    "row 9, column 2 ('malic_acid'): 'inf' is not": changed(9, 2, "inf"),
    "row 9, column 2 ('malic_acid'): '1e39' is not": changed(9, 2, "1e39"),
    "row 5, column 13 ('proline'): '1,480' has another mark": changed(5, 13, "1,480"),
    "'1,480.5' is not a plain": changed(5, 13, "1,480.5"),
    "row 179: has 5 cell(s), and the first row 14": text([HEADER, *ROWS[:-1], ROWS[-1][:5]]),
    "row 4: has 15 cell(s)": text([HEADER, *ROWS[:2], [*ROWS[2], "1"], *ROWS[3:]]),
    "row 2: has a quote that is not closed": text().replace("barolo", '"barolo', 1),
    "row 180: has a quote that is never closed": text() + '"1',
    "at least 4 different labels": changed(3, 14, "Barolo"),
    "there are 2 different labels": text([HEADER, *ROWS[:100]]),
    "has no column 'kind'": changed(1, 14, "sort"),
    "have one name; rename one": changed(1, 2, "alcohol"),
    "has 12 feature column(s)": text(row[1:] for row in [HEADER, *ROWS]),
    "has no rows below its header": text([HEADER]),
    "set `data.decimal: comma`": text([HEADER, *(["1,250"] * 13 + [name] for name in NAMES)]),
    "is a zip archive without NumPy arrays": b"PK\5\6" + bytes(18),
    "is damaged text": b"ORC\x15\x04\x00\x00\x10",
    "cannot be read as Parquet": b"PAR1\x15\x04\x00\x00\x10",
}


@pytest.mark.parametrize("message", DAMAGED)
def test_what_is_damaged_or_ambiguous_is_named(tmp_path, message):
    error = accrual("check", job_on(tmp_path, DAMAGED[message]), code=2).stderr
    assert message in error
    assert "wine.csv" in error


def test_predictions_are_standardized_as_the_training_rows_were(tmp_path):
    job = job_on(tmp_path, text([HEADER, *ROWS[::2]]))
    (tmp_path / "held.csv").write_text(text([HEADER, *ROWS[1::2]]))
    out = tmp_path / "out"
    result = train(job, out, *sets("data.validation_split=null", "data.validation.path=held.csv"))
    (tmp_path / "wine.csv").unlink()
    (tmp_path / "new.csv").write_text(text(["id", *row[-2::-1]] for row in [HEADER, *ROWS[1::2]]))
    weights = load_file(out / "model.safetensors")
    scaled = StandardScaler().fit(WINE.data[::2]).transform(WINE.data[1::2])
    expected = scaled @ weights["fc.weight"].T + weights["fc.bias"]
    np.testing.assert_allclose(raw_outputs(out, tmp_path / "new.csv"), expected, atol=1e-4)
    assert result["validation_accuracy"] == pytest.approx(
        np.mean(expected.argmax(1) == WINE.target[1::2])
    )
    assert (
        accrual("eval", out).stdout == accrual("eval", out, "--data", tmp_path / "held.csv").stdout
    )

    accrual("export", out, tmp_path / "wine.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "wine.onnx")
    (outputs,) = session.run(None, {"input": WINE.data[1::2].astype("f4")})
    np.testing.assert_allclose(outputs, expected, atol=1e-4)
    assert "nebbiolo" in session.get_modelmeta().custom_metadata_map["classes"]

    (tmp_path / "new.csv").write_text(changed(3, 14, "chianti"))
    error = accrual("eval", out, "--data", tmp_path / "new.csv", code=2).stderr
    assert "row 3, column 14 ('kind'): the label 'chianti' is none of the classes" in error


def test_eval_scores_the_rows_that_were_held_back(clean):
    rows, *_ = accrual("eval", clean).stdout.split()
    assert int(rows) == round(0.2 * len(ROWS))


@pytest.mark.parametrize("outputs", [3, 1])
def test_probabilities_come_with_their_classes(tmp_path, outputs):
    rows = [row for row in ROWS if outputs == 3 or row[-1] != NAMES[0]]
    settings = ["loss=bce_with_logits", "model.layers.0.linear.out_features=1"]
    job = job_on(tmp_path, text([HEADER, *rows]))
    train(job, tmp_path / "out", *sets(*settings) if outputs == 1 else [])
    result = accrual("predict", tmp_path / "out", tmp_path / "wine.csv", "--probabilities")
    (names,) = csv.reader(re.findall("the numbers are for: (.*)", result.stderr))
    chances = np.loadtxt(io.StringIO(result.stdout), delimiter=",", ndmin=2)
    assert len(names) == outputs
    truth = np.array([[row[-1] == name for name in names] for row in rows])
    assert np.mean((chances > 0.5) == truth) > 0.9


def test_regression_finds_the_least_squares_fit(tmp_path):
    x, y = load_diabetes(return_X_y=True, scaled=False)
    rows = [[*"abcd", "Target"], *np.c_[x[:, :4], y].tolist()]
    job = job_on(tmp_path, text(rows))
    settings = [
        "loss=mse",
        "data={train: {path: wine.csv}}",
        "training={epochs: 300, batch_size: 442, slots: 1}",
    ]
    train(
        job,
        tmp_path / "out",
        *sets(*settings, "model.input=[4]", "model.layers.0.linear.out_features=1"),
    )
    inputs = np.c_[x[:, :4], np.ones(len(x))]
    expected = inputs @ np.linalg.lstsq(inputs, y)[0]
    np.testing.assert_allclose(
        raw_outputs(tmp_path / "out", tmp_path / "wine.csv")[:, 0], expected, rtol=1e-3
    )


def test_a_numbered_label_is_found_by_its_name_in_other_files(tmp_path):
    out = tmp_path / "out"
    train(job_on(tmp_path, text()), out, *sets("data.label=-1"))
    (tmp_path / "other.csv").write_text(text([*row[::-1], "1"] for row in [HEADER, *ROWS]))
    first, other = (
        accrual("eval", out, "--data", tmp_path / name).stdout for name in ("wine.csv", "other.csv")
    )
    assert first == other


def test_predictions_without_a_header_go_by_the_width(tmp_path):
    out = tmp_path / "out"
    train(
        job_on(tmp_path, text([7, *row] for row in ROWS)),
        out,
        *sets("data.label=-1", "data.ignore=1"),
    )
    whole = accrual("predict", out, tmp_path / "wine.csv")
    assert "column 15 is taken for the label" in whole.stderr
    for start in ([], [7]):
        (tmp_path / "new.csv").write_text(text([*start, *row[:-1]] for row in ROWS))
        assert accrual("predict", out, tmp_path / "new.csv").stdout == whole.stdout


def test_another_run_is_not_resumed_with_its_columns_or_classes_swapped(tmp_path, clean):
    job = job_on(tmp_path, text(row[::-1] for row in [HEADER, *ROWS]))
    command = [
        "train",
        job,
        "--out",
        tmp_path / "out",
        "--resume-from",
        clean,
        *sets("training.epochs=4"),
    ]
    assert "'proline' in the place of 'alcohol'" in accrual(*command, code=2).stderr
    job_on(tmp_path, text())
    assert (
        "its classes in another order"
        in accrual(*command, *sets(f"data.classes={json.dumps(NAMES[::-1])}"), code=2).stderr
    )
    assert "resumes from" not in accrual(*command).stderr


def test_training_from_an_export_does_not_scale_twice(tmp_path, clean):
    accrual("export", clean, tmp_path / "wine.onnx")
    job, settings = job_on(tmp_path, text()), sets("model={onnx: wine.onnx}", "optimizer.lr=0")
    assert "scales its input itself" in accrual("check", job, *settings, code=2).stderr
    again = train(job, tmp_path / "out", *settings, *sets("data.standardize=false"))
    assert again["validation_loss"] == pytest.approx(summary(clean)["validation_loss"], rel=1e-4)
    assert (
        "your own file"
        in accrual("export", tmp_path / "out", tmp_path / "wine.onnx", code=2).stderr
    )


def test_a_full_temporary_folder_is_not_blamed_on_the_next_file(tmp_path):
    job = job_on(tmp_path, text())
    header = ",".join([*(f"x{i}" for i in range(1000)), "kind"]) + "\n"
    rows = "".join("0," * 1000 + f"{kind}\n" for kind in range(3))
    # As float32, the first file is beyond the 64 MiB that stay in memory.
    (tmp_path / "part1.csv").write_text(header + rows * 6000)
    (tmp_path / "part2.csv").write_text(header + rows)
    log = accrual(
        *("check", job, *sets("model.input=[1000]", "data.train.path=part*.csv")),
        code=2,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
    ).stderr
    assert "set TMPDIR to a folder with room" in log
