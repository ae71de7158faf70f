"""The policies as docs/formats.md gives them. `rows` is a table's ids in order of use."""

import math


class LruModel:
    def __init__(self, capacity, rows=()):
        self.capacity = capacity

    def use(self, id_, is_new):
        pass

    def after_call(self, rows, uses):
        pass

    def resize(self, rows, capacity):
        pass

    def victims(self, rows, count):
        return list(rows)[:count]

    def ranking(self, rows):
        return list(rows)[::-1]


class LfuModel:
    def __init__(self, capacity, rows=()):
        self.capacity, self.decay = capacity, 0
        self.scores, self.sheltered = dict.fromkeys(rows, 0), set(rows)
        self.after_call(rows, 0)

    def use(self, id_, is_new):
        self.scores[id_] = 0 if is_new else round(64 * math.log2(1 + 2 ** (self.scores[id_] / 64)))
        self.sheltered.add(id_)

    def _keep_sheltered(self, rows, count):
        sheltered = [id_ for id_ in rows if id_ in self.sheltered]
        for id_ in sheltered[: max(len(sheltered) - count, 0)]:
            self.sheltered.remove(id_)
            self.scores[id_] = max(self.scores[id_], -128)

    def after_call(self, rows, uses):
        steps, self.decay = divmod(self.decay + 64 * uses, 5 * self.capacity)
        self.scores = {id_: self.scores[id_] - steps for id_ in rows}
        self._keep_sheltered(rows, self.capacity // 4)

    def resize(self, rows, capacity):
        self.capacity, self.decay = capacity, 0
        self.after_call(rows, 0)

    def victims(self, rows, count):
        self._keep_sheltered(rows, len(rows) - count)
        return sorted((id_ for id_ in rows if id_ not in self.sheltered), key=self.scores.get)[:count]

    def ranking(self, rows):
        return sorted(rows, key=self.scores.get)[::-1]


POLICY_MODELS = {"lru": LruModel, "lfu": LfuModel}
