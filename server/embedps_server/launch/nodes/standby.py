"""The coordinator that a joined node runs when the catalog is in etcd."""

from collections.abc import Callable

from embedps._core.errors import Error
from embedps.v1.nodes_pb2 import NodeOrders, Plan
from embedps_server.launch import named_actors
from embedps_server.launch.coordinator_actors import CoordinatorOfNodes
from embedps_server.launch.nodes.orders import cluster_of
from embedps_server.launch.settings import COORDINATOR, NodeSettings
from embedps_server.machine import addresses


class Standby:
    def __init__(self, node: NodeSettings, join_token: str, warn: Callable[[str], None]) -> None:
        self._node, self._join_token, self._warn = node, join_token, warn
        self._plan = Plan()
        self.runs = False

    @property
    def join_ports(self) -> list[str]:
        """Its own, as host:port, if it runs."""
        return [addresses.join_address(self._node.advertise, self._plan.standby.join_port)] * self.runs

    def obey(self, orders: NodeOrders) -> None:
        plan = Plan(settings=orders.settings, standby=orders.standby)
        is_new, self._plan = plan != self._plan, plan
        # A port that was taken may come free.
        if not is_new and (self.runs or not orders.standby.catalog):
            return
        if self.runs:
            self.runs = False
            named_actors.remove([COORDINATOR])
        if not orders.standby.catalog:
            if self._node.etcd_ca_file or self._node.etcd_user:
                self._warn("the options for etcd have no effect: the head was started without --catalog")
        elif obstacle := self._obstacle(orders):
            if is_new:
                self._warn(f"this node runs no standby coordinator: {obstacle}")
        else:
            cluster = cluster_of(orders)
            named_actors.create(CoordinatorOfNodes, COORDINATOR, cluster, self._node, self._join_token, False)
            self.runs = True

    def _obstacle(self, orders: NodeOrders) -> str:
        node, settings, standby = self._node, orders.settings, orders.standby
        if standby.etcd_tls and not node.etcd_ca_file:
            return "it needs --etcd-ca, as the head has"
        if standby.etcd_login and not node.etcd_user:
            return "it needs --etcd-user and --etcd-password-file, as the head has"
        try:
            ports = (settings.port, settings.metrics_port, standby.join_port)
            addresses.check_free(node.host, filter(None, ports))
        except Error as error:
            return str(error)
        return ""
