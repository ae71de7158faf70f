"""Histories against logs that are written out record by record."""

from random import Random

from embedps.v1.replication_pb2 import TermStart
from embedps_server.replication.history import History


def history_of(log):
    history = History()
    for index, term in enumerate(log, 1):
        begins = index == 1 or log[index - 2] != term
        history = history.with_record(TermStart(term=term, index=index, process=term) if begins else None)
    return history


def test_what_two_histories_share_is_what_their_logs_do():
    random = Random(0)
    for _ in range(200):
        logs = [[]]
        for term in range(1, 12):
            earlier = random.choice(logs)
            logs.append(earlier[: random.randint(0, len(earlier))] + [term] * random.randint(1, 4))
        first, second = (log[: random.randint(0, len(log))] for log in random.sample(logs, 2))
        alike = [a == b for a, b in zip(first, second, strict=False)]
        assert history_of(first).shared_with(history_of(second)) == [*alike, False].index(False)


def test_a_log_from_before_all_remembered_terms_shares_nothing_that_is_known():
    long = list(range(1, 200))
    assert [history_of(long).shared_with(history_of(long[:end])) for end in (5, 190)] == [0, 190]
