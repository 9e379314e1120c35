"""A small generated dataset of drawn figures, for trying things with no download."""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vireid._utils import StrPath, check_count
from vireid.data.datasets.records import Dataset, Modality, Record, assemble

HEIGHT, WIDTH = 96, 48
CAMERAS: dict[int, Modality] = {1: "visible", 2: "visible", 3: "infrared", 4: "infrared"}
BACKGROUND, SKIN, TOP, PATTERN, BOTTOM, EXTRA = range(6)


def synthetic_dataset(
    folder: StrPath | None = None,
    *,
    train_identities: int = 150,
    test_identities: int = 40,
    images_per_camera: int = 4,
    seed: int = 0,
) -> Dataset:
    """Draw people as two visible and two infrared cameras might see them, with shape maps.

    An identity is a build, a cut of clothes, a pattern and accessories. Infrared brightness is only
    loosely tied to colour, and infrared shape maps often miss bare limbs. Scores on this data say
    nothing about real people. ``protocol(query="infrared")`` searches one modality for the other.

    Args:
        folder: A new or empty folder that gets ``images/`` and ``shapes/``, in the layout of
            :func:`read_folder`. By default, a temporary one that lasts as long as the process.
        train_identities: People to train on.
        test_identities: Other people, to test on.
        images_per_camera: Pictures of each person from each camera.
        seed: The same seed gives the same pictures.

    Example:
        >>> dataset = synthetic_dataset(train_identities=3, test_identities=2)
        >>> len(dataset.train), len(dataset.test), dataset.test[0].modality
        (48, 32, 'visible')
    """
    check_count("train_identities", train_identities)
    check_count("test_identities", test_identities)
    check_count("images_per_camera", images_per_camera)
    check_count("seed", seed, minimum=0)
    if folder is None:
        folder = tempfile.mkdtemp(prefix="vireid-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    root = Path(folder).expanduser()
    if root.exists() and any(root.iterdir()):
        raise FileExistsError(f"folder must be new or empty, but {root} holds files")
    numbers = range(test_identities + train_identities)
    records = [one for person in numbers for one in _write(root, person, images_per_camera, seed)]
    tested = test_identities * len(CAMERAS) * images_per_camera
    train, test = records[tested:], records[:tested]
    return assemble("synthetic", root.absolute(), {"train": train, "test": test}, {})


def _write(root: Path, person: int, count: int, seed: int) -> list[Record]:
    rng = np.random.default_rng([seed, person])
    traits, colours = rng.random(12), rng.uniform(0.1, 0.9, (6, 3))
    colours[SKIN] = np.array([0.9, 0.7, 0.55]) * rng.uniform(0.5, 1)
    colours[PATTERN] = (colours[TOP] + 0.5) % 1
    warmth = 0.5 * colours.mean(1) + rng.uniform(0.1, 0.5, 6)
    warmth[SKIN], warmth[PATTERN] = 0.9, (warmth[TOP] + 0.5) % 1
    records = []
    for camera, modality in CAMERAS.items():
        name = Path(modality, f"{person:04d}", f"cam{camera}")
        folders = [root / kind / name for kind in ("images", "shapes")]
        for folder in folders:
            folder.mkdir(parents=True)
        for number in range(count):
            parts = _draw_parts(traits, rng)
            body = parts != BACKGROUND
            palette = colours if modality == "visible" else warmth[:, None]
            image = _photograph(palette[parts], body, rng)
            if modality == "infrared" and rng.random() < 0.7:
                body[HEIGHT // 4 :] &= parts[HEIGHT // 4 :] != SKIN
            path, shape_path = folders[0] / f"{number}.jpg", folders[1] / f"{number}.png"
            Image.fromarray(image).save(path, quality=90)
            Image.fromarray(body * np.uint8(255)).save(shape_path)
            records.append(Record((path,), person, modality, camera, (shape_path,)))
    return records


def _draw_parts(traits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One pose of one person, as a map of part numbers."""
    shoulders, hips, waist, sleeve, hem, skirt, hat, bag, pattern, period, limb, head = traits
    shoulders, hips, waist = 6 + 7 * shoulders, 5 + 6 * hips, 42 + 16 * waist
    canvas = Image.new("L", (WIDTH, HEIGHT))
    pen, x = ImageDraw.Draw(canvas), WIDTH / 2
    for side in (-1, 1):
        leg = np.array([[x + side * hips / 2, waist], [x + side * rng.uniform(3, 9), 92]])
        hand = [x + side * (shoulders + rng.uniform(2, 7)), 54]
        arm = np.array([[x + side * shoulders, 22], hand])
        for (start, end), cover, part in ((leg, 0.3 + hem, BOTTOM), (arm, 0.1 + sleeve, TOP)):
            thickness = round(3 + 3 * limb) + 2 * (part == BOTTOM)
            pen.line([*start, *end], SKIN, thickness - 1)
            pen.line([*start, *(start + min(cover, 1) * (end - start))], part, thickness)
    if skirt < 0.35:
        flare, low = hips + 6, waist + 14 + 18 * hem
        pen.polygon([x - hips, waist, x + hips, waist, x + flare, low, x - flare, low], BOTTOM)
    pen.polygon([x - shoulders, 20, x + shoulders, 20, x + hips, waist, x - hips, waist], TOP)
    radius = 4.5 + 2.5 * head
    pen.ellipse([x - radius, 20 - 2.2 * radius, x + radius, 20], SKIN)
    if hat < 0.4:
        pen.rectangle([x - radius - 10 * hat, 4, x + radius + 10 * hat, 9], EXTRA)
    if bag < 0.5:
        pen.rectangle([x + shoulders - 2, 26 + 60 * bag, x + shoulders + 9, 40 + 60 * bag], EXTRA)
    parts = np.array(canvas)
    rows, columns = np.indices(parts.shape) // int(3 + 5 * period)
    motifs = (rows, columns, rows + columns, np.zeros_like(rows))
    parts[(parts == TOP) & (motifs[int(4 * pattern)] % 2 == 1)] = PATTERN
    parts = np.roll(parts, rng.integers(-3, 4, 2).tolist(), axis=(0, 1))
    return parts[:, ::-1] if rng.random() < 0.5 else parts


def _photograph(figure: np.ndarray, body: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The figure before a blotchy wall, under varying light and with sensor noise."""
    blotches = rng.uniform(0.15, 0.6, (4, 3, figure.shape[2]))
    wall = blotches.repeat(HEIGHT // 4, 0).repeat(WIDTH // 3, 1)
    image = np.where(body[..., None], figure, wall) * rng.uniform(0.75, 1.2)
    image += rng.normal(0, 0.04, (HEIGHT, WIDTH, 1))
    return (255 * image.clip(0, 1)).astype(np.uint8).squeeze()
