"""Image folders, against Pillow and torchvision."""

import io
import shutil

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageOps
from safetensors.numpy import save_file
from sklearn.datasets import load_sample_image

from tests.cluster import kill
from tests.harness import (
    accrual,
    example,
    fashion,
    model_bytes,
    raw_outputs,
    save_job,
    sets,
    train,
    write_job,
)

PHOTO = Image.fromarray(load_sample_image("china.jpg"))
CLASSES = ["ankle boot", "bag", "trouser"]
JOB = {
    "model": {"input": [3, 20, 20], "layers": ["flatten", {"linear": {"out_features": 3}}]},
    "data": {"train": {"path": "images"}, "scale": 1 / 255, "validation_split": 0.25},
    "training": {"slots": 2, "batch_size": 8, "epochs": 2},
    "optimizer": {"lr": 0.02},
}


def write_folder(folder, save=lambda image, path: image.save(path)):
    images, labels = fashion("t10k")
    for name, label in zip(CLASSES, (9, 8, 1), strict=True):
        (folder / "images" / name).mkdir(parents=True)
        for index, image in enumerate(images[labels == label][:20, 0]):
            save(
                Image.fromarray(image).convert("RGB"), folder / "images" / name / f"{index:02}.png"
            )
    return save_job(folder, JOB)


def mirror(folder, shape, **data):
    """A run whose model gives its input back."""
    count = int(np.prod(shape))
    layers = ["flatten", {"linear": {"name": "fc", "out_features": count, "bias": False}}]
    job = {
        "model": {"input": shape, "layers": layers, "init": "eye.safetensors"},
        "loss": "mse",
        "data": data,
        "training": {"slots": 1},
        "optimizer": {"lr": 0},
    }
    save_file({"fc.weight": np.eye(count, dtype="f4")}, folder / "eye.safetensors")
    train(
        write_job(folder, job, np.zeros((1, *shape), "f4"), np.zeros((1, count), "f4")),
        folder / "out",
    )
    return folder / "out"


@pytest.mark.parametrize(("channels", "resize"), [(3, None), (3, 23), (1, 31), (3, 12)])
def test_the_model_sees_what_torchvision_would_show_it(tmp_path, channels, resize):
    out = mirror(tmp_path, [channels, 20, 20], **({"resize": resize} if resize else {}))
    photos = tmp_path / "photos"
    photos.mkdir()
    PHOTO.save(photos / "wide.jpg")
    PHOTO.crop((100, 0, 301, 427)).save(photos / "tall.JPEG", progressive=True)
    PHOTO.resize((13, 9)).save(photos / "tiny.png")
    PHOTO.resize((90, 60)).convert("P").save(photos / "palette.png")
    PHOTO.convert("1").save(photos / "bits.png")
    PHOTO.convert("CMYK").save(photos / "inks.jpg")
    PHOTO.convert("L").save(photos / "grey.jpg")
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[0x112] = orientation
        PHOTO.resize((64, 48)).save(photos / f"turned-{orientation}.jpg", exif=exif)
    functional = torchvision.transforms.functional
    for path, actual in zip(sorted(photos.iterdir()), raw_outputs(out, photos), strict=True):
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB" if channels == 3 else "L")
        resized = functional.resize(functional.pil_to_tensor(image).float(), resize or 20)
        expected = functional.center_crop(resized, 20).flatten()
        # A JPEG file stores its own grey, which Pillow computes again from the colours.
        tolerance = 2.5 if channels == 1 else 0.51 if path.stem == "inks" else 0.01
        np.testing.assert_allclose(actual, expected, atol=tolerance, err_msg=path.name)


def test_arrays_are_resized_on_request(tmp_path):
    out = mirror(tmp_path, [1, 20, 20], resize=24)
    images = fashion("t10k")[0][:3]
    np.save(tmp_path / "large.npy", images[:, 0])
    transforms = torchvision.transforms
    expected = transforms.CenterCrop(20)(transforms.Resize(24)(torch.from_numpy(images).float()))
    np.testing.assert_allclose(
        raw_outputs(out, tmp_path / "large.npy"), expected.flatten(1), atol=0.01
    )


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    assert train(write_folder(folder), folder / "out")["validation_accuracy"] > 0.8
    return folder / "out"


def with_strays(image, path):
    image.save(path)
    for name in (".DS_Store", f"._{path.name}", "notes.txt", "../README.md"):
        (path.parent / name).write_text("no image")
    (path.parent.parent / ".ipynb_checkpoints").mkdir(exist_ok=True)
    image.save(path.parent.parent / ".ipynb_checkpoints/copy.png")


def in_subfolders(image, path):
    (path.parent / path.stem[0]).mkdir(exist_ok=True)
    image.save(path.parent / path.stem[0] / path.name)


SAVED = {
    "grey": lambda image, path: image.convert("L").save(path),
    "grey with alpha": lambda image, path: image.convert("LA").save(path),
    "RGBA": lambda image, path: image.convert("RGBA").save(path),
    "16 bits": lambda image, path: Image.fromarray(np.array(image, "u2")[..., 0] * 257).save(path),
    "upper case": lambda image, path: image.save(path.with_suffix(".PNG")),
    "a wrong extension": lambda image, path: image.save(path.with_suffix(".jpg"), "png"),
    "stray files": with_strays,
    "subfolders": in_subfolders,
}


@pytest.mark.parametrize("way", SAVED)
def test_a_folder_gives_the_clean_folders_model(tmp_path, clean, way):
    train(write_folder(tmp_path, SAVED[way]), tmp_path / "out")
    assert model_bytes(tmp_path / "out") == model_bytes(clean)


def test_a_pattern_names_the_same_images(tmp_path, clean):
    train(write_folder(tmp_path), tmp_path / "out", *sets("data.train.path=images/*/*.png"))
    assert model_bytes(tmp_path / "out") == model_bytes(clean)


def test_predict_names_each_image_and_its_class(clean):
    lines = accrual("predict", clean, clean.parent / "images").stdout.splitlines()
    answers = [line.split(",") for line in lines]
    assert len(answers) == 60
    assert np.mean([f"/{name}/" in path for path, name in answers]) > 0.8


def encoded(kind):
    file = io.BytesIO()
    PHOTO.save(file, kind)
    return file.getvalue()


def test_faults_in_a_jpegs_metadata_are_passed_over(tmp_path, clean):
    sound = encoded("jpeg")
    scan = sound.index(b"\xff\xda")
    files = [
        sound,
        sound[:11] + b"\3" + sound[12:],
        sound[: scan + 12] + b"\0" + sound[scan + 13 :],
    ]
    for index, content in enumerate(files):
        (tmp_path / f"{index}.jpg").write_bytes(content + b"a phone's trailer" * 50)
    outputs = raw_outputs(clean, tmp_path)
    np.testing.assert_array_equal(outputs, outputs[[0, 0, 0]])
    (tmp_path / "1.jpg").write_bytes(files[1][:20_000])
    assert "1.jpg: is a damaged image" in accrual("predict", clean, tmp_path, code=2).stderr


DAMAGED = {
    "half a JPEG": (encoded("jpeg")[:20_000], "is a damaged image"),
    "half a PNG": (encoded("png")[:20_000], "is a damaged image"),
    "a hole": (encoded("png")[:9000] + bytes(100) + encoded("png")[9100:], "is a damaged image"),
    "empty": (b"", "neither a JPEG nor a PNG"),
    "GIF": (encoded("gif"), "neither a JPEG nor a PNG"),
    "huge": (encoded("jpeg").replace(b"\x01\xab\x02\x80", b"\xf0\x00\xf0\x00", 1), "the limit is"),
}


@pytest.mark.parametrize("way", DAMAGED)
def test_a_damaged_image_is_named(tmp_path, way):
    job = write_folder(tmp_path)
    content, message = DAMAGED[way]
    (tmp_path / "images/bag/07.png").write_bytes(content)
    for command in (["check", job], ["train", job, "--out", tmp_path / "out"]):
        error = accrual(*command, code=2).stderr
        assert "bag/07.png: " in error
        assert message in error


def test_the_folders_must_be_the_models_classes(tmp_path):
    job = write_folder(tmp_path)
    shutil.rmtree(tmp_path / "images/bag")
    assert "2 different labels ('ankle boot', 'trouser')" in accrual("check", job, code=2).stderr
    assert (
        "classes: 'trouser', 'bag'"
        in accrual("check", job, *sets("data.classes=[trouser, bag, ankle boot]")).stdout
    )


@pytest.mark.parametrize("source", ["arrays", "files"])
@pytest.mark.slow
def test_a_resnet_with_augmentation_keeps_its_bytes_through_a_kill(tmp_path, cluster, source):
    job = example("resnet20")
    job["training"].update(epochs=12, batch_size=4, slots=3)
    images, labels = fashion("train")
    path = write_job(tmp_path / "job", job, images[:60], labels[:60], validate=True)
    settings = []
    if source == "files":
        write_folder(tmp_path)
        settings = sets(
            f"data={{train: {{path: {tmp_path}/images}}, validation_split: 0.2}}",
            "data.standardize=true",
            "data.augment={random_resized_crop: [0.5, 1], flip: true}",
            f"model.layers.{len(job['model']['layers']) - 1}.linear.out_features=3",
        )
    assert train(path, tmp_path / "baseline", *settings)["exact"]
    train(path, tmp_path / "plain", *settings, *sets("data.augment=null"))
    assert model_bytes(tmp_path / "plain") != model_bytes(tmp_path / "baseline")

    faulted = cluster(path, 2, *settings, "--min-workers", 2)
    faulted.serve_all()
    first, second = faulted.worker(), faulted.worker()
    faulted.leader.expect(r"epoch 1/")
    kill(first)
    faulted.leader.expect(rf":{first.pid}\) (left|was dropped)")
    for process in [*faulted.shards, second]:
        process.finish()
    assert model_bytes(faulted.out) == model_bytes(tmp_path / "baseline")
