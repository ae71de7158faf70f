import numpy as np
import pytest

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


@pytest.mark.parametrize("room", [2, 0.5])
def test_it_beats_the_most_rated_films_on_movielens(client, test_data, room):
    ours, popular = two_tower.main([str(test_data / "ml-latest-small" / "ratings.csv"), f"--room={room}"])

    assert ours > popular
    assert (client.table("films").stats().evictions > 0) == (room < 1)
