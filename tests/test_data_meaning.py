"""Data means what its user means, against scikit-learn and Pillow."""

import csv
import io
import json
import os
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import onnxruntime
import pytest
import yaml
from PIL import Image, ImageOps, PngImagePlugin
from safetensors.numpy import load_file
from sklearn.preprocessing import LabelBinarizer, LabelEncoder, StandardScaler

from tests.harness import ROOT, accrual, model_bytes, raw_outputs, save_job, sets, train
from tests.test_images import PHOTO, mirror

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=200).round(3)
SORTED = np.repeat(["a", "b"], 100)
# Seconds, nanoseconds, a latitude, and a plain number.
LARGE = np.c_[
    1_700_000_000 + RANDOM.integers(0, 60, 200),
    1.7e18 + RANDOM.integers(0, 10**6, 200) * 1024,
    37.774 + RANDOM.normal(size=200) * 1e-5,
    NOISE,
]


def write_table(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def linear_job(folder, inputs, outputs, **data):
    job = {
        "model": {
            "input": [inputs],
            "layers": [{"linear": {"name": "fc", "out_features": outputs}}],
        },
        "data": {"train": {"path": "rows.csv"}, **data},
        "training": {"slots": 1, "epochs": 10},
        "optimizer": {"type": "adam", "lr": 0.1},
    }
    return save_job(folder, job)


def linear(out, inputs):
    weights = load_file(out / "model.safetensors")
    return inputs @ weights["fc.weight"].T + weights["fc.bias"]


def exported(out, inputs):
    accrual("export", out, out.parent / "model.onnx")
    session = onnxruntime.InferenceSession(out.parent / "model.onnx")
    return session.run(None, {"input": inputs})[0]


def scored(out, *data):
    return json.loads(accrual("eval", out, "--json", *data).stdout)


def predicted(out, *inputs, **options):
    return list(csv.reader(io.StringIO(accrual("predict", out, *inputs, **options).stdout)))


def test_an_arrays_labels_are_the_names_of_numbered_folders(tmp_path):
    images, labels = np.eye(16, dtype="u1")[:12].reshape(12, 4, 4) * 255, np.arange(1, 13)
    for label, image in zip(labels, images, strict=True):
        (tmp_path / f"images/{label}").mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / f"images/{label}/a.png")
    np.savez(tmp_path / "numbers.npz", x=images, y=labels)
    np.savez(tmp_path / "one-hot.npz", x=images, y=LabelBinarizer().fit_transform(labels))
    np.savez(tmp_path / "from-0.npz", x=images, y=labels - 1)
    job = linear_job(tmp_path, 16, 12, scale=1 / 255, validation={"path": "numbers.npz"})
    model = "model={input: [1, 4, 4], layers: [flatten, linear: {out_features: 12}]}"
    out = tmp_path / "out"
    assert train(job, out, *sets(model, "data.train.path=images"))["validation_accuracy"] == 1
    expected = scored(out, "--data", tmp_path / "images")
    for name in ("numbers.npz", "one-hot.npz"):
        assert scored(out, "--data", tmp_path / name) == pytest.approx(expected)
    error = accrual("eval", out, "--data", tmp_path / "from-0.npz", code=2).stderr
    assert "row 0 (counting from 0): the label '0' is none of the classes" in error


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        ([1, 2, 3], [1, 2, 3]),
        ([2, 0, 1], [2, 0, 1]),
        ([7, -1, 5], [7, -1, 5]),
        ([7, 9, 5], [0, 1, 2]),
    ],
)
def test_data_classes_orders_an_arrays_labels(tmp_path, classes, labels):
    np.save(tmp_path / "x.npy", np.eye(3, dtype="f4"))
    np.save(tmp_path / "y.npy", labels)
    source = {"features": "x.npy", "labels": "y.npy"}
    out = tmp_path / "out"
    train(linear_job(tmp_path, 3, 3, train=source, validation=source, classes=classes), out)
    assert predicted(out, tmp_path / "x.npy") == [[str(name)] for name in classes]
    assert scored(out)["accuracy"] == 1


@pytest.mark.parametrize(
    "names",
    [["01", "1", "001"], ["00", "01", "02"], ["9007199254740993", "9007199254740992", "7"]],
)
def test_labels_that_differ_only_in_their_digits_stay_apart(tmp_path, names):
    rows = write_table(tmp_path / "rows.csv", a=[1, 0, 0], b=[0, 1, 0], label=names)
    out = tmp_path / "out"
    train(linear_job(tmp_path, 2, len(LabelEncoder().fit(names).classes_)), out)
    assert predicted(out, rows) == [[name] for name in names]
    assert scored(out, "--data", rows)["accuracy"] == 1
    if names[0] != "00":
        write_table(rows, a=[1], b=[0], label=["0" + names[0].replace("01", "001")])
        assert "is none of the classes" in accrual("eval", out, "--data", rows, code=2).stderr


def test_names_that_look_the_same_are_the_same(tmp_path):
    rows = write_table(tmp_path / "rows.csv", **{"âge": [1, 5]}, label=["café", "thé"])
    train(linear_job(tmp_path, 1, 2), tmp_path / "out")
    text = unicodedata.normalize("NFD", rows.read_text()).replace("\n", "\N{NO-BREAK SPACE}\n")
    (tmp_path / "other.csv").write_text(text)
    assert scored(tmp_path / "out", "--data", tmp_path / "other.csv")["accuracy"] == 1


def test_padded_labels_are_never_merged_and_are_found_by_their_value(tmp_path):
    job = linear_job(tmp_path, 1, 3)
    write_table(tmp_path / "rows.csv", x=[5, 7], label=["01", "1"])
    assert "2 different labels ('01', '1')" in accrual("check", job, code=2).stderr
    write_table(tmp_path / "rows.csv", x=[5, 7], label=["00", "02"])
    assert "classes:" not in accrual("check", job).stdout
    padded = write_table(tmp_path / "rows.csv", x=[5, 7, 9], label=["03", "01", "02"])
    plain = write_table(tmp_path / "plain.csv", x=[5, 7, 9], label=[3, 1, 2])
    train(job, tmp_path / "out")
    assert scored(tmp_path / "out", "--data", plain) == scored(tmp_path / "out", "--data", padded)


def test_an_id_does_not_give_the_label_away(tmp_path):
    ids = np.arange(1, 201)
    rows = write_table(tmp_path / "rows.csv", Id=ids, noise=NOISE, label=SORTED)
    job, out = linear_job(tmp_path, 2, 2, validation_split=0.2), tmp_path / "out"
    assert train(job, out)["validation_accuracy"] < 0.7
    outputs = raw_outputs(out, rows)
    without = write_table(tmp_path / "without.csv", noise=NOISE, other=ids)
    np.testing.assert_array_equal(raw_outputs(out, without), outputs)
    np.testing.assert_allclose(exported(out, np.c_[-ids, NOISE].astype("f4")), outputs, atol=1e-5)
    assert train(job, tmp_path / "kept", *sets("data.keep=id"))["validation_accuracy"] > 0.9
    for settings, message in [
        (["data.keep=ib"], "has no column 'ib', which data.keep names"),
        (["data.keep=3"], "column 3 ('label') is no feature"),
        (["data.keep=Id", "data.ignore=Id"], "'Id' is in data.ignore or data.label too"),
    ]:
        assert message in accrual("check", job, *sets(*settings), code=2).stderr


COUNT = np.arange(200)
SHUFFLED = RANDOM.permutation(200)
COLUMNS = [
    ("row", COUNT[::-1], "cross_entropy", "left out"),
    ("PassengerId", SHUFFLED + 892, "mse", "left out"),
    ("user_id", SHUFFLED * 7, "cross_entropy", "left out"),
    ("sample", COUNT + 1001, "cross_entropy", "refused"),
    ("t", SHUFFLED, "mse", "refused"),
    ("year", COUNT + 1820, "mse", "trained on"),
    ("shop_id", SHUFFLED // 2, "cross_entropy", "trained on"),
    ("acid", SHUFFLED * 7, "cross_entropy", "trained on"),
    ("age", np.where(SHUFFLED == 9, 100, SHUFFLED), "cross_entropy", "trained on"),
]


@pytest.mark.parametrize(("name", "values", "loss", "fate"), COLUMNS, ids=[c[0] for c in COLUMNS])
def test_which_columns_only_number_the_rows(tmp_path, name, values, loss, fate):
    write_table(tmp_path / "rows.csv", noise=NOISE, **{name: values}, label=COUNT // 100)
    job = linear_job(tmp_path, 2, 1 if loss == "mse" else 2)
    result = accrual("check", job, *sets(f"loss={loss}"), code=2 if fate == "refused" else 0)
    assert (f"('{name}') only numbers the rows" in result.stderr) == (fate != "trained on")
    assert (f"left out: '{name}'" in result.stdout) == (fate == "left out")


def test_an_array_with_a_count_is_refused(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.c_[NOISE, COUNT], y=COUNT // 100)
    job = linear_job(tmp_path, 2, 2, train={"path": "rows.npz"})
    assert "column 2 (counting from 1) only numbers" in accrual("check", job, code=2).stderr
    accrual("check", job, *sets("data.keep=2"))


def test_a_count_may_start_again_in_each_file(tmp_path):
    for part, rows in enumerate(np.split(COUNT, 2)):
        write_table(tmp_path / f"{part}.csv", index=COUNT[:100], x=NOISE[rows], label=SORTED[rows])
    job = linear_job(tmp_path, 2, 2, train={"path": "?.csv"})
    assert "left out: 'index'" in accrual("check", job).stdout


@pytest.mark.parametrize("kind", ["table", "float64", "int64", "a given mean"])
def test_large_numbers_are_standardized_with_all_of_their_digits(tmp_path, kind):
    features = LARGE.astype("i8") if kind == "int64" else LARGE
    labels = (features[:, 0] % 1_700_000_000 >= 30).astype(int)
    scaler = StandardScaler().fit(features)
    np.save(tmp_path / "x.npy", features)
    np.save(tmp_path / "y.npy", labels)
    rows = write_table(
        tmp_path / "rows.csv", **dict(zip("abcd", features.T, strict=True)), y=labels
    )
    source = {"path": "rows.csv"} if kind == "table" else {"features": "x.npy", "labels": "y.npy"}
    scaling = {"standardize": True}
    if kind == "a given mean":
        scaling = {"mean": scaler.mean_.tolist(), "std": scaler.scale_.tolist()}
    out = tmp_path / "out"
    result = train(linear_job(tmp_path, 4, 2, train=source, validation=source, **scaling), out)
    assert result["validation_accuracy"] > 0.95
    expected = linear(out, scaler.transform(features))
    for path in (rows, tmp_path / "x.npy"):
        np.testing.assert_allclose(raw_outputs(out, path), expected, atol=1e-4)
    np.testing.assert_allclose(exported(out, features.astype("f8")), expected, atol=1e-4)


def test_an_export_takes_float32_where_that_has_the_digits(tmp_path):
    features = (2000 + NOISE[:, None]).astype("f4")
    write_table(tmp_path / "rows.csv", x=features[:, 0].tolist(), label=NOISE > 0)
    train(linear_job(tmp_path, 1, 2), tmp_path / "out")
    expected = linear(tmp_path / "out", StandardScaler().fit_transform(features.astype("f8")))
    np.testing.assert_allclose(exported(tmp_path / "out", features), expected, atol=2e-3)


def test_targets_that_float32_cannot_tell_apart_are_refused(tmp_path):
    write_table(tmp_path / "rows.csv", x=NOISE, y=LARGE[:, 0])
    np.savez(tmp_path / "rows.npz", x=NOISE[:, None], y=LARGE[:, 0].astype("i8"))
    (tmp_path / "rows.svm").write_text("".join(f"{y} 1:1\n" for y in LARGE[:, 0]))
    job = linear_job(tmp_path, 1, 1)
    for name in ("rows.csv", "rows.npz", "rows.svm"):
        error = accrual("check", job, *sets("loss=mse", f"data.train.path={name}"), code=2).stderr
        assert "subtract 1700000000 from them" in error
    write_table(tmp_path / "rows.csv", x=NOISE, y=NOISE * 1e9 + 0.1)
    accrual("check", job, *sets("loss=mse"))


PLAIN = "a,b,note,label\n" + "".join(
    f'{x},{y:.1e},"a {"long " * (i % 2)}note",{1 - 2 * (i % 2)}\n'
    for i, (x, y) in enumerate(NOISE[:40].reshape(20, 2))
)
TYPED = {
    "spaces, then a tab": PLAIN.replace(',"', '\t"').replace(",", "   "),
    "tabs or spaces by the row": "".join(
        line.replace(",", "\t" if i % 4 else " \t " if i % 8 else "  ")
        for i, line in enumerate(PLAIN.splitlines(keepends=True))
    ),
    "a Unicode minus": PLAIN.replace("-", "\N{MINUS SIGN}"),
    "dashes in Windows-1252": PLAIN.replace("-", "\N{EN DASH}").encode("cp1252"),
    "no-break spaces": PLAIN.replace("1\n", "1\N{NO-BREAK SPACE}\n"),
    **{name: PLAIN.encode(name) for name in ("utf-16-le", "utf-32-le", "utf-32-be")},
    "UTF-16BE with a mark": f"\ufeff{PLAIN}".encode("utf-16-be"),
    "UTF-32BE with a mark": f"\ufeff{PLAIN}".encode("utf-32-be"),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    (folder / "rows.csv").write_text(PLAIN)
    train(linear_job(folder, 2, 2, ignore=3), folder / "out")
    return folder / "out"


@pytest.mark.parametrize("way", TYPED)
def test_a_typed_table_gives_the_plain_ones_model(tmp_path, plain, way):
    content = TYPED[way]
    (tmp_path / "rows.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    train(linear_job(tmp_path, 2, 2, ignore=3), tmp_path / "out")
    assert model_bytes(tmp_path / "out") == model_bytes(plain)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["длина стебля растения", "一二三" * 6])
def test_a_wide_table_needs_no_mark_and_no_latin_header(tmp_path, encoding, name):
    rows = "".join(f"{i}\t{i % 3}.5\t{i % 2}\r\n" for i in range(6))
    (tmp_path / "rows.csv").write_bytes(f"\t{name}\tlabel\r\n{rows}".encode(encoding))
    assert f"features: '{name}'" in accrual("check", linear_job(tmp_path, 1, 2)).stdout


@pytest.mark.parametrize("gap", ["\t\t", "  \t\t", "\t"])
def test_columns_that_are_aligned_with_several_tabs(tmp_path, gap):
    rows = "".join(f"{i}.5\t\t{i % 3}{gap}{i % 2}\n" for i in range(6))
    (tmp_path / "rows.csv").write_text(f"width{gap}height\t\tlabel\n{rows}")
    assert "'width', 'height'" in accrual("check", linear_job(tmp_path, 2, 2)).stdout


def test_versions_are_classes_as_they_are_spelled(tmp_path):
    write_table(tmp_path / "rows.csv", x=[5, 7, 9], label=["1.1", "1.10", "1.2"])
    assert "'1.1', '1.10', '1.2'" in accrual("check", linear_job(tmp_path, 1, 3)).stdout


def test_an_index_with_gaps_is_left_out_too(tmp_path):
    write_table(tmp_path / "rows.csv", index=COUNT + COUNT // 7, noise=NOISE, label=SORTED)
    assert "left out: 'index'" in accrual("check", linear_job(tmp_path, 2, 2)).stdout


def test_resume_from_refuses_a_class_in_anothers_place(tmp_path):
    write_table(tmp_path / "rows.csv", x=[5, 7, 9], label=[1, 2, 3])
    job = linear_job(tmp_path, 1, 3)
    train(job, tmp_path / "old")
    write_table(tmp_path / "rows.csv", x=[5, 7, 9], label=[2, 3, 4])
    arguments = ["--out", tmp_path / "new", "--resume-from", tmp_path / "old"]
    refusal = accrual("train", job, *arguments, "--set", "training.epochs=99", code=2).stderr
    assert "'2' in the place of '1'" in refusal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r"], ids=["LF", "CR"])
def test_a_pasted_job_is_the_plain_one(tmp_path, plain, encoding, end):
    job = yaml.safe_load((plain.parent / "job.yaml").read_text())
    job["data"].update(root=str(plain.parent), label="\N{EN DASH}1")
    text = yaml.safe_dump(job, allow_unicode=True, default_flow_style=None, width=999)
    text = f"# A job.\n{text}".replace("\n", f" {end}").replace(" ", "\N{NO-BREAK SPACE}")
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    expected = accrual("check", plain.parent / "job.yaml").stdout
    assert accrual("check", tmp_path / "job.yaml").stdout == expected


def tagged_files(orientation):
    """Each way to say it, by the name of a file."""
    exif = Image.Exif()
    exif[0x112] = orientation
    block = exif.tobytes()
    xmp = f'<rdf:Description tiff:Orientation="{orientation}"/>'

    def saved(kind, image=None, **options):
        file = io.BytesIO()
        (image or PHOTO.resize((12, 8))).save(file, kind, **options)
        return file.getvalue()

    def with_text(key, text):
        info = PngImagePlugin.PngInfo()
        info.add_itxt(key, text, zip=True)
        return saved("png", pnginfo=info)

    chunk = b"eXIf" + block[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    deep = Image.fromarray(np.array(PHOTO.resize((12, 8)).convert("L"), "u2") * 257)
    long_tag = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x112, 4, 1, orientation, 0)
    return {
        "exif.png": saved("png", exif=exif),
        "late.png": saved("png")[:-12] + chunk + saved("png")[-12:],
        "deep.png": saved("png", deep, exif=exif),
        "profile.png": with_text("Raw profile type exif", f"\nexif\n{len(block)}\n{block.hex()}\n"),
        "xmp.png": with_text("XML:com.adobe.xmp", xmp),
        "xmp.jpg": saved("jpeg", xmp=xmp.encode()),
        "long.jpg": saved("jpeg", exif=long_tag),
    }


def test_every_orientation_tag_is_obeyed_as_pillow_obeys_it(tmp_path):
    for folder in ("tagged", "upright"):
        (tmp_path / folder).mkdir()
    for orientation in range(1, 9):
        for name, content in tagged_files(orientation).items():
            (tmp_path / f"tagged/{orientation}-{name}").write_bytes(content)
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
            assert image.size == ((12, 8) if orientation < 5 else (8, 12)), name
            Image.fromarray(np.array(image)).save(tmp_path / f"upright/{orientation}-{name}.png")
    out = mirror(tmp_path, [3, 8, 8])
    np.testing.assert_allclose(
        raw_outputs(out, tmp_path / "tagged"), raw_outputs(out, tmp_path / "upright"), atol=0.01
    )


def image_job(folder, names):
    for index, name in enumerate(names):
        (folder / "images" / name).mkdir(parents=True)
        PHOTO.rotate(180 * index).save(folder / "images" / name / "photo.jpg")
    job = {
        "model": {"input": [3, 4, 4], "layers": ["flatten", {"linear": {"out_features": 2}}]},
        "data": {"train": {"path": "images"}, "standardize": True},
        "training": {"slots": 1, "epochs": 5},
        "optimizer": {"lr": 0.1},
    }
    return save_job(folder, job)


def test_an_edit_in_the_middle_of_an_image_is_noticed_and_a_copy_is_not(tmp_path):
    job, out = image_job(tmp_path, ["up", "down"]), tmp_path / "out"
    train(job, out)
    shutil.copytree(tmp_path / "images", tmp_path / "copy/images", copy_function=shutil.copyfile)
    train(job, out, "--data-root", tmp_path / "copy", *sets("training.epochs=6"))
    path = tmp_path / "images/up/photo.jpg"
    content, before = bytearray(path.read_bytes()), path.stat()
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    error = accrual("train", job, "--out", out, *sets("training.epochs=7"), code=2).stderr
    assert "data.train differs from the data that the run began on" in error


def test_predictions_hold_no_formulas(tmp_path):
    names = ['=HYPERLINK("x","y")', "-1"]
    train(image_job(tmp_path, names), tmp_path / "out")
    lines = predicted(tmp_path / "out", "--", *names, cwd=tmp_path / "images")
    assert lines == [[f"./{names[0]}/photo.jpg", f"'{names[0]}"], ["./-1/photo.jpg", "-1"]]


@pytest.mark.parametrize("kind", ["table", "images"])
def test_a_run_of_the_first_rules_keeps_them(tmp_path, kind):
    """The table has an Id, timestamps, and the labels 01 and 1. The images are turned PNGs."""
    folder = shutil.copytree(ROOT / "tests/rules-0" / kind, tmp_path / kind)
    data = folder / ("rows.csv" if kind == "table" else "images")
    expected = load_file(folder / "expected.safetensors")
    outputs = expected.pop("outputs")
    np.testing.assert_allclose(raw_outputs(folder / "run", data), outputs, atol=1e-5)
    train(folder / "job.yaml", folder / "run", *sets("training.epochs=2"))
    actual = load_file(folder / "run/model.safetensors")
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5)


def test_a_run_of_the_first_rules_takes_a_new_arrays_labels_as_names(tmp_path):
    folder = ROOT / "tests/rules-0/table"
    rows = np.loadtxt(folder / "rows.csv", delimiter=",", skiprows=1)
    np.savez(tmp_path / "rows.npz", x=rows[:, :-1], y=rows[:, -1])
    assert scored(folder / "run", "--data", tmp_path / "rows.npz") == scored(
        folder / "run", "--data", folder / "rows.csv"
    )
