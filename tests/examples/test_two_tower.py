import numpy as np
import pytest

import embedps
from examples import two_tower


def test_it_learns_generated_tastes(client, tmp_path):
    random = np.random.default_rng(0)
    lines = ["userId,movieId,rating,timestamp"]
    for user in range(200):
        # Ten tastes of 30 films each, all equally popular.
        films = user % 10 * 30 + random.permutation(30)[:25]
        lines += [f"{user},{film},4.0,{time}" for time, film in enumerate(films)]
    (tmp_path / "ratings.csv").write_text("\n".join(lines))

    ours, popular = two_tower.main([str(tmp_path / "ratings.csv")])

    assert ours > 0.9
    assert popular < 0.2


def test_it_reads_what_the_demo_reads_and_orders_by_time(tmp_path):
    rows = [(user, 10 + film, 4, f"{9 - film}") for user in (1, 2) for film in range(6)]
    layouts = {
        "csv": ["userId,movieId,rating,timestamp", *(",".join(map(str, row)) for row in rows)],
        "dat": ["::".join(map(str, row)) for row in rows],
        "dates": ["Date;Stars;Item;User", *(f"2020-01-0{t};{r},0;{f};{u}" for u, f, r, t in rows)],
    }
    latest = embedps.hash_ids(["11", "10"]).tolist()
    for name, lines in layouts.items():
        (tmp_path / name).write_text("\r\n".join(lines), "utf-8-sig")
        assert [each.tolist() for each in two_tower.read_users(tmp_path / name)[1]] == [latest] * 2
    (tmp_path / "timeless").write_text("\n".join("\t".join(map(str, row[:3])) for row in rows))
    assert list(map(len, two_tower.read_users(tmp_path / "timeless")[0])) == [4, 4]


@pytest.mark.parametrize("room", [2, 0.5])
@pytest.mark.slow
def test_it_beats_the_most_rated_films_on_movielens(client, test_data, room):
    ours, popular = two_tower.main([str(test_data / "ml-latest-small" / "ratings.csv"), f"--room={room}"])

    assert ours > popular
    assert (client.table("films").stats().evictions > 0) == (room < 1)


@pytest.mark.slow
def test_int8_rows_cost_next_to_no_recall(client, test_data):
    ratings = str(test_data / "ml-latest-small" / "ratings.csv")
    exact, narrow = (
        two_tower.main([ratings, f"--table={each}", f"--dtype={each}"])[0] for each in ("float32", "int8")
    )

    assert narrow >= exact - 0.002
