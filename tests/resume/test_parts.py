"""A wrapped loader gives the batches and draws the numbers of the bare one, whatever it is built from."""

from dataclasses import replace

import pytest

from tests.resume.host import run
from tests.resume.parts import COLLATORS, INDEXED, ITERABLE, PIPELINES, SAMPLERS, STEPS, Recipe, compare

DATASETS = [*INDEXED, *ITERABLE, *PIPELINES]


def compare_all(url, recipes, restarts):
    """In one process. Each run builds its objects anew, from another seed."""
    for number, recipe in enumerate(recipes):
        compare(url / str(number), recipe, restarts)


def in_new_process(function, *arguments, **options):
    return run(1, function, *arguments, **options)[0]


@pytest.mark.parametrize("dataset", DATASETS)
def test_each_dataset(tmp_path, dataset):
    recipe = Recipe.draw(DATASETS.index(dataset), [dataset], workers=[0])
    run(
        1,
        compare_all,
        tmp_path,
        [replace(recipe, noise="python" if recipe.noise == "none" else recipe.noise)],
        2,
    )


def test_epochs_that_are_cut_short(tmp_path):
    """Tick 3 lies between the first two."""
    recipes = [Recipe(dataset, cut=2) for dataset in ITERABLE if "Place" in dataset or "State" in dataset]
    run(1, compare_all, tmp_path, recipes, [3])


def test_each_sampler(tmp_path):
    recipes = [replace(Recipe.draw(n, INDEXED, workers=[0]), sampler=name) for n, name in enumerate(SAMPLERS)]
    run(1, compare_all, tmp_path, recipes, 1)


def test_each_collator(tmp_path):
    run(1, compare_all, tmp_path, [Recipe(collator=name) for name in COLLATORS], 1)


def test_a_source_shares_the_global_generators_with_every_kind_of_step(tmp_path):
    recipes = [Recipe("Shuffles", noise="torch", step=step) for step in STEPS]
    run(1, compare_all, tmp_path, recipes, 2)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("Rewinds"),
        Recipe("RewindsWithState", workers=2),
        Recipe("StartsWhereLoaded", cut=2),
        Recipe(sampler="shuffled", peek=True),
        Recipe(collator="closure"),
        Recipe(collator="object", workers=2, persistent=True),
        Recipe(collator="state_dict", workers=1),
        Recipe("batched map", noise="python"),
        Recipe("batched filter", noise="numpy", workers=2, size=24),
        Recipe(sampler="chases", workers=2, size=30),
        Recipe(sampler="lazy", noise="torch", workers=1, persistent=True, cut=2),
    ],
    ids=lambda recipe: f"{recipe.dataset}-{recipe.sampler}-{recipe.collator}-{recipe.workers}",
)
def test_restarts_in_new_processes(tmp_path, recipe):
    compare(tmp_path, recipe, [1, 4], run=in_new_process)


def drawn(seeds, workers):
    return [Recipe.draw(seed, DATASETS, workers) for seed in seeds]


def test_random_loaders_with_workers(tmp_path):
    run(1, compare_all, tmp_path, drawn(range(0, 6 * 5, 5), [1, 2]), 1)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("count", "workers"), [(4, [0]), (1, [1, 2, 3])], ids=["no workers", "workers"])
def test_many_random_loaders(tmp_path, count, workers):
    recipes = drawn(range(1000, 1000 + count * len(DATASETS)), workers)
    run(1, compare_all, tmp_path, recipes, 3)
