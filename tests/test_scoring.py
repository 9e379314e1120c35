"""A model is scored as its dataset says, and never on people whom it trained on."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.data import trees
from tests.data.test_own import identities
from vireid.data import READERS, read_csv, read_folder
from vireid.embedding import Embedder, load_embedder
from vireid.evaluation import choose_protocol, score
from vireid.export import export_safetensors
from vireid.features import load_features
from vireid.models import CRI
from vireid.scoring import dataset_for, score_model
from vireid.search import Gallery
from vireid.training import Run, RunSettings, Trainer, start_run

pytestmark = pytest.mark.usefixtures("narrow_backbones")
SMALL = {"model": "cri", "image_size": trees.SIZE}
ROUTES = ("run", "export", "python")


def saved(folder, settings):
    Run.create(folder, settings).save(Trainer(settings.build()), 1)
    return folder


def model_of(dataset, route, folder, **options):
    if route == "python":
        return Embedder(CRI(2), trees.SIZE, trained_on=dataset, **options)
    run = saved(folder / "run", RunSettings.of(dataset, **SMALL))
    export_safetensors(load_embedder(run), folder / "weights")
    return load_embedder(folder / "weights" if route == "export" else run, **options)


def png_copy(site, folder):
    for path in site.rglob("*.jpg"):
        copy = folder / path.relative_to(site).with_suffix(".png")
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((24, 48)).save(copy)
    return folder


def people(report):
    return report.settings["queries"][0] // 2


@pytest.fixture
def site(tmp_path):
    return trees.write_site(tmp_path / "site")[0]


@pytest.mark.parametrize("name", READERS)
def test_features_score_as_their_dataset_does(name, tmp_path):
    if name == "folder":
        root, _ = trees.write_site(tmp_path, pattern="{modality}/{identity}/cam{number}/0.jpg")
    else:
        root, _ = getattr(trees, f"write_{name}")(tmp_path)
    dataset = READERS[name](root, **({"split": 3} if name == "regdb" else {}))
    Embedder(CRI(2), trees.SIZE).embed_records(dataset.test).save(tmp_path / "features.npz")
    features = load_features(tmp_path / "features.npz")
    assert score(features).to_dict() == score(features, dataset.protocol()).to_dict()
    other = {"shots": 10} if name == "sysu" else {"query": "visible"}
    pair = choose_protocol(features, **other), dataset.protocol(**other)
    assert score(features, pair[0]).to_dict() == score(features, pair[1]).to_dict()


@pytest.mark.parametrize("order", [lambda r: r.modality, lambda r: (r.identity, r.paths[0].name)])
def test_a_test_set_in_another_order_than_its_protocol_is_refused(site, order):
    dataset, embedder = read_folder(site, test_fraction=1), Embedder(CRI(2), trees.SIZE)
    records = sorted(dataset.test, key=order)
    with pytest.raises(ValueError, match="another order"):
        score_model(embedder, replace(dataset, test=records))
    with pytest.raises(ValueError, match="another order"):
        score(embedder.embed_records(records), dataset.protocol())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("change", ["none", "moved", "renamed"])
def test_trained_people_are_refused(site, tmp_path, route, change):
    trained = read_folder(site)
    embedder = model_of(trained, route, tmp_path)
    if change in ("moved", "renamed"):
        site = shutil.copytree(site, tmp_path / "copy")
        shutil.rmtree(trained.root)
    for folder in list(site.glob("*/*")) if change == "renamed" else ():
        folder.rename(folder.with_name(f"person {folder.name}"))
    everyone, count = read_folder(site, test_fraction=1), len(identities(trained.train))
    features = embedder.embed_records(everyone.test)
    features.save(tmp_path / "features.npz")
    by_hand = embedder.embed(features.paths, features.modalities, identities=features.identities)
    for leak in (features, by_hand, load_features(tmp_path / "features.npz")):
        with pytest.raises(ValueError, match=f"trained on {count} test identities"):
            score(leak)
    with pytest.raises(ValueError, match=f"trained on {count} test identities"):
        score_model(embedder, everyone)
    assert people(score_model(embedder, read_folder(site))[0]) == 12 - count
    assert "NOT A TEST SCORE" in str(score_model(embedder, everyone, allow_trained=True)[0])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["copy", "other site", "other site at the same path"])
def test_a_folder_that_may_be_a_copy_or_another_site_is_asked_about(site, tmp_path, route, kind):
    embedder, is_copy = model_of(read_folder(site), route, tmp_path), kind == "copy"
    if is_copy:
        root = png_copy(site, tmp_path / "copy")
    else:
        root, _ = trees.write_site(site.parent if "path" in kind else tmp_path / "other", site=1)
    dataset = read_folder(root)
    embedder.embed_records(dataset.records).save(tmp_path / "features.npz")
    with pytest.raises(ValueError, match=r"--same-people.*--new-people"):
        score_model(embedder, dataset)
    with pytest.raises(ValueError, match=r"--same-people.*--new-people"):
        score(load_features(tmp_path / "features.npz"))
    assert "NOT A TEST SCORE" in str(score_model(embedder, dataset, allow_trained=True)[0])
    embedder.same_people = is_copy
    assert people(score_model(embedder, dataset)[0]) == (3 if is_copy else 12)


def test_a_run_scores_new_names_without_asking(site, tmp_path):
    other, _ = trees.write_site(tmp_path / "other", range(13, 25), site=1)
    embedder = model_of(read_folder(site), "run", tmp_path)
    assert people(score_model(embedder, dataset_for(embedder, root=other))[0]) == 12


def test_an_export_is_not_scored_on_a_copy_that_is_split_otherwise(site, tmp_path):
    embedder = model_of(read_folder(site, test_fraction=0), "export", tmp_path, same_people=True)
    with pytest.raises(ValueError, match="test fraction that it trained with"):
        score_model(embedder, read_folder(png_copy(site, tmp_path / "copy")))


def test_an_export_knows_the_test_part_of_its_own_folder(site, tmp_path):
    embedder = model_of(dataset := read_folder(site), "export", tmp_path)
    assert people(score(embedder.embed_records(dataset.test))) == 3


def fine_tuned(source, root, folder, **given):
    given |= {"dataset": "folder", "root": str(root), "weights": str(source)}
    with start_run(folder, given) as (run, dataset):
        run.save(Trainer(run.build(source)), 1)
    return dataset


def test_a_fine_tuned_run_knows_its_sources_people_in_a_copy(site, tmp_path):
    model_of(read_folder(site), "run", tmp_path)
    other, _ = trees.write_site(tmp_path / "other", range(13, 25), site=1)
    fine_tuned(tmp_path / "run", other, tmp_path / "tuned")
    copy = read_folder(png_copy(site, tmp_path / "copy"))
    with pytest.raises(ValueError, match="--same-people"):
        score_model(tmp_path / "tuned", copy)
    assert people(score_model(load_embedder(tmp_path / "tuned", same_people=True), copy)[0]) == 3


def test_fine_tuning_validates_on_nobody_whom_its_source_trained_on(site, tmp_path):
    model_of(first := read_folder(site), "run", tmp_path)
    with pytest.raises(ValueError, match="starting weights did not train on; got 0"):
        fine_tuned(tmp_path / "run", site, tmp_path / "tuned", val_fraction=0.2)
    trees.write_site(site.parent, range(13, 25))
    dataset = fine_tuned(tmp_path / "run", site, tmp_path / "tuned", val_fraction=0.2)
    assert (
        len(identities(dataset.val) - identities(first.train)) == len(identities(dataset.val)) > 1
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_table_of_other_frames_of_trained_people_is_refused(site, tmp_path, route):
    for number in range(2):
        rows = [f"{p},{p.parts[-2]},{p.parts[-3]}" for p in site.rglob(f"{number}.jpg")]
        (site / f"{number}.csv").write_text("\n".join(["path,identity,modality", *rows]))
    embedder = model_of(read_csv(site / "0.csv", test_fraction=0), route, tmp_path)
    with pytest.raises(ValueError, match="--same-people"):
        score_model(embedder, read_csv(site / "1.csv"))


@pytest.mark.parametrize("name", ["sysu", "site"])
def test_a_model_of_unknown_training_is_not_scored_on_a_training_set(name, tmp_path):
    root, _ = getattr(trees, f"write_{name}")(tmp_path)
    dataset = READERS[name.replace("site", "folder")](root)
    with pytest.raises(ValueError, match="trained on"):
        score(Embedder(CRI(2), trees.SIZE).embed_records(dataset.train))


def test_exported_weights_hold_no_name_and_no_path(tmp_path):
    root, _ = trees.write_folder(tmp_path / "secret site")
    model_of(read_folder(root, test_fraction=0), "export", tmp_path)
    with safe_open(tmp_path / "weights", "pt") as file:
        text = json.dumps(json.loads(file.metadata()["vireid"]), ensure_ascii=False)
    assert not any(word in text for word in ("Zoë", "Ana", "李", "secret", '"007"'))


def test_a_blank_frame_of_several_people_identifies_nobody(site, tmp_path):
    for folder in site.glob("visible/*"):
        shutil.copy(site / "infrared/1/0.jpg", folder / "blank.jpg")
    dataset = read_folder(site)
    assert people(score_model(model_of(dataset, "run", tmp_path), dataset)[0]) == 3


def as_version_1(folder):
    """Make a run, and weights exported from it, as 8c7921d wrote them."""
    state = torch.load(folder / "checkpoint.pt")
    settings = {k: v for k, v in json.loads(state["settings"]).items() if k != "marks"}
    torch.save(state | {"version": 1, "settings": json.dumps(settings)}, folder / "checkpoint.pt")
    export_safetensors(load_embedder(folder), folder / "weights")
    with safe_open(folder / "weights", "pt") as file:
        header = {k: v for k, v in json.loads(file.metadata()["vireid"]).items() if k != "marks"}
    metadata = {"vireid": json.dumps(header | {"version": 1})}
    save_file(load_file(folder / "weights"), folder / "old weights", metadata)


def test_version_1_models_keep_their_split(tmp_path):
    root, _ = trees.write_folder(tmp_path / "people")
    tested, everyone = {"7", "a,b"}, read_folder(root, test_fraction=1).test
    trained = [record for record in everyone if record.identity not in tested]
    run = saved(tmp_path / "run", RunSettings.of(trained, **SMALL))
    as_version_1(run)
    other, _ = trees.write_site(tmp_path / "other", site=1)
    embedder = load_embedder(run, same_people=False)
    assert people(score_model(embedder, dataset_for(embedder, root=other))[0]) == 12
    for moves in (False, True):
        root = root.rename(tmp_path / "moved") if moves else root
        for model in (run, run / "old weights", run / "weights"):
            embedder, file = load_embedder(model), tmp_path / "features.npz"
            score_model(embedder, dataset_for(embedder, root=root), features=file)
            assert set(load_features(file).identities) == tested


def test_settings_that_list_only_names_still_guard_them(site, tmp_path):
    settings = replace(RunSettings([], **SMALL), identities=list("123456"))
    embedder = load_embedder(saved(tmp_path / "run", settings))
    assert people(score_model(embedder, read_folder(site))[0]) == 6


@pytest.mark.parametrize("route", ROUTES)
def test_a_blank_frame_does_not_join_two_sites(site, tmp_path, route):
    other, _ = trees.write_site(tmp_path / "other", site=1)
    for root in (site, other):
        Image.new("RGB", (16, 32)).save(root / "visible/2/0.jpg")
    embedder = model_of(read_folder(site), route, tmp_path, same_people=False)
    assert people(score_model(embedder, read_folder(other))[0]) == 12


def test_a_version_1_run_knows_its_people_after_they_move_and_one_leaves(site, tmp_path):
    trained = [r for r in read_folder(site, test_fraction=1).test if int(r.identity) < 10]
    as_version_1(run := saved(tmp_path / "run", RunSettings.of(trained, **SMALL)))
    moved = site.rename(tmp_path / "moved")
    for folder in list(moved.glob("*/2")):
        shutil.rmtree(folder)
    score_model(run, read_folder(moved), features=tmp_path / "features.npz")
    assert set(load_features(tmp_path / "features.npz").identities) == {"10", "11", "12"}


def test_allow_trained_scores_a_whole_folder(site, tmp_path):
    embedder = model_of(read_folder(site), "run", tmp_path)
    (report,) = score_model(embedder, allow_trained=True)
    assert (people(report), report.settings["trained_people"]) == (12, 9)


def test_a_dataset_name_of_ones_own_does_not_hide_trained_people(site, tmp_path):
    dataset = read_folder(site)
    names = sorted({record.identity for record in dataset.train})
    settings = RunSettings(names, recipe={"dataset": "campus"}, **SMALL)
    (report,) = score_model(load_embedder(saved(tmp_path / "run", settings)), dataset)
    assert people(report) == len({record.identity for record in dataset.test})


def test_a_gallery_file_still_marks_trained_people(site, tmp_path):
    dataset, gallery = read_folder(site), Gallery()
    gallery.add(model_of(dataset, "python", tmp_path).embed_records(dataset.records))
    gallery.save(tmp_path / "gallery.npz")
    features = load_features(tmp_path / "gallery.npz")
    assert set(features.identities[features.trained]) == {r.identity for r in dataset.train}
    with pytest.raises(ValueError, match="the model trained on"):
        score(features)


def test_a_copy_whose_numbers_are_padded_is_asked_about(site, tmp_path):
    embedder, copy = model_of(read_folder(site), "run", tmp_path), png_copy(site, tmp_path / "copy")
    for folder in list(copy.glob("*/*")):
        folder.rename(folder.with_name(folder.name.zfill(4)))
    with pytest.raises(ValueError, match="--same-people"):
        score_model(embedder, read_folder(copy))
    embedder.same_people = True
    assert people(score_model(embedder, read_folder(copy))[0]) == 3


def test_trained_names_on_decoded_pictures_are_asked_about(site, tmp_path):
    embedder, records = model_of(read_folder(site), "run", tmp_path), read_folder(site).train
    pictures = [Image.open(record.paths[0]).copy() for record in records]
    names, modalities = [r.identity for r in records], [r.modality for r in records]
    with pytest.raises(ValueError, match="--same-people"):
        score(embedder.embed(pictures, modalities, identities=names))


def test_a_run_that_is_fine_tuned_by_hand_knows_its_sources_people(site, tmp_path):
    model_of(read_folder(site), "run", tmp_path)
    other, _ = trees.write_site(tmp_path / "other", range(13, 25), site=1)
    run = Run.create(tmp_path / "tuned", RunSettings.of(read_folder(other), **SMALL))
    run.save(Trainer(run.build(tmp_path / "run")), 1)
    assert people(score_model(tmp_path / "tuned", read_folder(site))[0]) == 3


def test_a_fine_tuned_run_keeps_the_names_of_a_source_that_lists_only_those(site, tmp_path):
    source = saved(tmp_path / "run", RunSettings(list("123456"), **SMALL))
    other, _ = trees.write_site(tmp_path / "other", range(13, 25), site=1)
    fine_tuned(source, other, tmp_path / "tuned")
    with pytest.raises(ValueError, match="--same-people"):
        score_model(tmp_path / "tuned", read_folder(site))


def test_a_few_shared_names_do_not_hide_the_people_of_an_exported_source(site, tmp_path):
    model_of(read_folder(site), "export", tmp_path)
    other, _ = trees.write_site(tmp_path / "other", range(12, 24), site=1)
    fine_tuned(tmp_path / "weights", other, tmp_path / "tuned", same_people=False)
    copy = read_folder(png_copy(site, tmp_path / "copy"))
    assert people(score_model(load_embedder(tmp_path / "tuned", same_people=True), copy)[0]) == 3


def test_nobody_is_validated_on_who_is_trained_on_under_another_name(site, tmp_path):
    given = SMALL | {"dataset": "folder", "root": str(site), "val_fraction": 0.25}
    with start_run(tmp_path / "first", given) as (_, dataset):
        shutil.copy(dataset.val[0].paths[0], dataset.train[0].paths[0].with_name("copy.jpg"))
    refusal = pytest.raises(ValueError, match=f"validation people {dataset.val[0].identity} ")
    with refusal, start_run(tmp_path / "second", given):
        pass


def test_any_score_and_any_recipe_are_saved(tmp_path):
    run = Run.create(tmp_path, RunSettings(["ann", "bob"], **SMALL))
    trainer, run.settings.recipe["notes"] = Trainer(run.build()), tmp_path
    for epoch, value in enumerate(np.array([np.nan, 0.2, 0.4, 0.3])):
        run.save(trainer, epoch, value)
    assert (Run.open(tmp_path).best, Run.open(tmp_path / "best.pt").epoch) == (0.4, 2)
