"""A planner, nodes that obey it and a coordinator that is only a lineup, on a clock that the test turns."""

import itertools
from types import SimpleNamespace

from embedps.v1.nodes_pb2 import NodeReport
from embedps.v1.storage_pb2 import Move
from embedps_server.launch.advice import Advice
from embedps_server.launch.nodes.orders import post_from
from embedps_server.launch.nodes.planner import Planner
from embedps_server.launch.posts import parse_name
from embedps_server.launch.settings import ClusterSettings
from embedps_server.launch.site_map import site_map_at_start
from embedps_server.launch.site_map_file import site_map_from_json, site_map_to_json
from embedps_server.lineup import Formation, Lineup

CLUSTER, PORT = 77, 7780
_numbers = itertools.count(1)


class Node:
    def __init__(self, name, **report):
        self.report = NodeReport(**{"identity": name, "host": name, **report})
        # By name. A folder is its life and its cluster.
        self.posts, self.folders, self.problem = {}, {}, ""
        self.seats_too_large = set()
        # The posts that it has ended.
        self.ended = []
        self.restart()

    def restart(self):
        self.report.start, self.posts = next(_numbers), {}

    def fresh_report(self):
        report = NodeReport()
        report.CopyFrom(self.report)
        for name, (life, cluster) in self.folders.items():
            shard, replica, epoch = parse_name(name)
            report.folders.add(
                shard=shard, replica=replica, epoch=epoch, has_rows=True, life=life, cluster=cluster
            )
        for name, post in self.posts.items():
            has_started = name in self.folders
            report.processes.add(
                post=post, has_started=has_started, problem="" if has_started else self.problem
            )
        return report

    def obey(self, orders):
        posts = {post_from(post).name: post for post in orders.posts}
        self.ended += [
            n for n, post in self.posts.items() if n not in posts or post_from(posts[n]) != post_from(post)
        ]
        self.posts = posts
        for name in () if self.problem else posts:
            self.folders.setdefault(name, (next(_numbers), CLUSTER))
        for name in (*orders.discarded, *orders.outdated):
            del self.folders[name]


class World:
    def __init__(self, shards, replicas, names, **options):
        self.now, self.sure, self.advice = 0.0, True, Advice()
        self.cluster = ClusterSettings(shards, PORT, "", nodes=len(names), replicas=replicas, **options)
        self.lineup = Lineup(Formation(1, shards, replicas))
        self.up, self.away = {name: Node(name) for name in names}, {}
        # By seat, the life that is in step, once the catalog has groups.
        self.lives, self.dispensable, self.moves = None, set(), []
        self.planner, self.whole = None, True
        self.new_head()
        self.passes(2)

    def new_head(self, site_map=None):
        """By default with the last one's site map, as read from its file."""
        if site_map is None and self.planner:
            site_map = site_map_from_json(site_map_to_json(self.planner.site_map))
        site_map = site_map_at_start(site_map or None, self.cluster.shards, self.cluster.replicas)
        self.planner = Planner(self.cluster, site_map, self, SimpleNamespace(monotonic=lambda: self.now))

    def is_sure(self):
        return self.sure

    def cluster_id(self):
        return CLUSTER

    def life_in_step(self, seat):
        return None if self.lives is None else self.lives.get(seat, 0)

    def can_do_without(self, seat):
        return seat in self.dispensable

    def all_in_step(self):
        return not self.dispensable and not self.lineup.move

    def is_whole(self):
        return self.whole

    def lack_of_room(self, arrival):
        node = (self.up | self.away)[arrival.place.site.identity]
        return "too little memory" if arrival.seat in node.seats_too_large else ""

    def join(self, name, **report):
        self.up[name] = Node(name, **report)
        self.passes()

    def leave(self, name):
        self.away[name] = self.up.pop(name)

    def come_back(self, name):
        self.up[name] = self.away.pop(name)
        self.up[name].restart()

    def passes(self, seconds=1, copying=True):
        """Returns each present seat's node. With `copying`, a move's second process catches up at once."""
        for _ in range(int(2 * seconds)):
            self.now += 0.5
            self._follow(copying)
            for node in self.up.values():
                if (orders := self.planner.hear(node.fresh_report())) is not None:
                    node.obey(orders)
            offsets = [post.offset for _, post in self.planner.site_map.posts()]
            assert len(set(offsets)) == len(offsets)
        return "".join(site.identity for site in self.planner.site_map.present.sites)

    def _follow(self, copying):
        if self.lineup is None:
            return self.planner.do_without_catalog()
        present, move = self.planner.site_map.present, self.lineup.move
        if move and move.stage == Move.COPYING and copying and move.node in self.up:
            seat = move.replica * present.formation.shards + move.shard
            if folder := self.up[move.node].folders.get(present.name_of(seat)):
                self.lives[seat], move.stage = folder[0], Move.DONE
        self.advice = advice = self.planner.follow(self.lineup)
        if advice.ends_move:
            self.lineup = self.lineup._replace(move=None)
        elif advice.new_move:
            seat, node = advice.new_move
            self.moves.append((present.sites[seat].identity, node))
            replica, shard = divmod(seat, present.formation.shards)
            self.lineup = self.lineup._replace(move=Move(shard=shard, replica=replica, node=node))
            self.note_lives()

    def note_lives(self):
        present, nodes = self.planner.site_map.present, self.up | self.away
        folders = (
            nodes[site.identity].folders[present.name_of(seat)] for seat, site in enumerate(present.sites)
        )
        self.lives = {seat: life for seat, (life, _) in enumerate(folders)}

    def begin_scaling(self, shards, replicas):
        present, last = self.lineup.present, self.lineup.last_epoch
        self._before = present
        if shards == present.shards:
            present, coming = present._replace(replicas=max(replicas, present.replicas)), None
        else:
            last += 1
            coming = Formation(last, shards, replicas)
        self._after = coming or present._replace(replicas=replicas)
        self.lineup = Lineup(present, coming, is_scaling=True, is_scaled=True, last_epoch=last)

    def end_scaling(self, commit=True):
        present = self._after if commit else self._before
        self.lives = self.lives if present.epoch == self._before.epoch else None
        self.lineup = Lineup(present, is_scaled=True, last_epoch=self.lineup.last_epoch)

    def scale(self, shards, replicas):
        self.begin_scaling(shards, replicas)
        self.passes(2)
        self.end_scaling()
        return self.passes(2)

    def running(self):
        return {name: sorted(node.posts) for name, node in self.up.items() if node.posts}

    def folders(self):
        return {name: sorted(node.folders) for name, node in self.up.items() if node.folders}
