"""Stands in for the kubelet, the storage driver and cluster DNS: runs a namespace's pods under Docker."""

import contextlib
import ipaddress
import json
import re
import subprocess
import time
import urllib.request
from dataclasses import dataclass

from tests.support.docker import docker
from tests.support.kubernetes import Refused, selects

_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Any shorter, and asking takes the cores that starting pods need.
_SYNC_PERIOD_S = 2.0
# What of a container is given to Docker, or does not bear on how it runs here.
_KNOWN_FIELDS = {
    *("name", "image", "command", "args", "env", "ports", "resources", "securityContext", "volumeMounts"),
    *("livenessProbe", "readinessProbe", "imagePullPolicy", "terminationMessagePath"),
    "terminationMessagePolicy",
}
# Run as root. Arguments: fsGroup, and for each volume under /volumes, the files to put in it and their mode.
_PREPARE_VOLUMES = """
import base64, json, os, pathlib, sys
for name, (files, mode) in json.load(sys.stdin).items():
    root = pathlib.Path("/volumes", name)
    for key, content in files.items():
        (root / key).write_bytes(base64.b64decode(content))
        (root / key).chmod(mode)
    for path in [root, *root.rglob("*")]:
        os.chown(path, -1, int(sys.argv[1]))
        path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o440 if files else 0o660))
"""


def _bytes(quantity):
    number, unit = re.fullmatch(r"(\d+)([MG])i", quantity).groups()
    return int(number) << {"M": 20, "G": 30}[unit]


@dataclass
class Running:
    pod: dict
    container: str
    ip: str
    ready: bool = False

    @property
    def spec(self):
        (container,) = self.pod["spec"]["containers"]
        return container

    def get(self, port_name, path, timeout=30):
        (port,) = (each["containerPort"] for each in self.spec["ports"] if each["name"] == port_name)
        with _HTTP.open(f"http://{self.ip}:{port}{path}", timeout=timeout) as reply:
            return reply.read().decode()

    def passes(self, probe_name):
        probe = self.spec[probe_name]
        try:
            self.get(probe["httpGet"]["port"], probe["httpGet"]["path"], probe["timeoutSeconds"])
        except OSError:
            return False
        return True

    def execute(self, *command):
        return docker("exec", self.container, *command)


class PodContainers(contextlib.ExitStack):
    """Every container gets an IP address that none had before, on a network with no way out."""

    def __init__(self, namespace, image):
        super().__init__()
        self._namespace, self._image = namespace, image
        # The network's name, and the label and prefix of all that is made here.
        self._own = f"embedps-{namespace.name}"
        self._next_sync = 0.0
        self.running = {}
        # The name and exit code of each pod that has ended.
        self.ended = []

    def __enter__(self):
        # Docker picks a free subnet, but lets us choose addresses only in one that we have named.
        docker("network", "create", "--internal", self._own)
        subnet = docker("network", "inspect", "--format={{(index .IPAM.Config 0).Subnet}}", self._own).strip()
        docker("network", "rm", self._own)
        docker("network", "create", "--internal", f"--subnet={subnet}", self._own)
        self.callback(docker, "network", "rm", self._own)
        self.callback(self._remove_all, "volume")
        self.callback(self._remove_all, "container", "--all")
        self._unused_ips = map(str, ipaddress.ip_network(subnet).hosts())
        next(self._unused_ips)  # The bridge has it.
        return self

    def _remove_all(self, kind, *options):
        for name in docker(kind, "ls", "--quiet", f"--filter=label={self._own}", *options).split():
            if kind == "container":
                self._print_log(name)
            docker(kind, "rm", "--force", name)

    def _print_log(self, container):
        # pytest shows it if the test failed.
        print("---", container, flush=True)
        subprocess.run(["docker", "logs", "--tail=60", container], stderr=subprocess.STDOUT)

    def sync(self):
        """End the deleted pods, start the new ones, and report readiness. True if all are ready."""
        time.sleep(max(0, self._next_sync - time.monotonic()))
        self._next_sync = time.monotonic() + _SYNC_PERIOD_S
        pods = self._namespace.all("pods")
        for name, running in list(self.running.items()):
            if name not in pods or pods[name]["metadata"]["uid"] != running.pod["metadata"]["uid"]:
                grace = running.pod["spec"]["terminationGracePeriodSeconds"]
                docker("stop", "-t", grace, running.container)
                self._forget(name)
        for name in pods.keys() - self.running.keys():
            self.running[name] = self._start(pods[name])
        alive = docker("ps", f"--filter=label={self._own}", "--format={{.Names}}").split()
        for name, running in self.running.items():
            assert running.container in alive, f"{name} ended by itself"
            if (ready := running.passes("readinessProbe")) != running.ready:
                running.ready = ready
                # The controller may have deleted it meanwhile.
                with contextlib.suppress(Refused):
                    self._namespace.report_running(running.pod, ready)
        return all(running.ready for running in self.running.values())

    def delete(self, name, kill=False):
        """As `kubectl delete pod` does or, with `kill`, the loss of its machine."""
        if kill:
            # Unplugged first, so that its peers get no reset.
            docker("network", "disconnect", self._own, self.running[name].container)
            docker("kill", self.running[name].container)
            self._forget(name)
        self._namespace.kubectl("delete", "pod", name)

    def _forget(self, name):
        container = self.running.pop(name).container
        self.ended.append((name, int(docker("wait", container))))
        self._print_log(container)
        docker("rm", container)

    def client_command(self, options, *command):
        """What runs a program in the network, beside the pods."""
        network = self._network_options(next(self._unused_ips))
        return ["docker", "run", "--interactive", *network, *options, self._image, *command]

    def secret_mount(self, secret, path):
        """The option that mounts a Secret which some pod has mounted."""
        return f"--mount=src={self._own}-secret-{secret},dst={path},readonly,volume-nocopy"

    def _network_options(self, ip):
        # No resolver but Docker's own is asked about a pod that is away.
        dns = ("--dns=127.0.0.1", "--dns-search=.")
        return [f"--label={self._own}", f"--network={self._own}", f"--ip={ip}", *dns]

    def _dns_names(self, pod):
        for name, service in self._namespace.all("services").items():
            spec, domain = service["spec"], f"{name}.{self._namespace.name}.svc.cluster.local"
            if not selects(spec["selector"], pod):
                continue
            if spec["clusterIP"] != "None":
                yield domain
            # Docker names a container from its start, so a name that waits for readiness is left out.
            elif pod["spec"]["subdomain"] == name and spec.get("publishNotReadyAddresses"):
                yield f"{pod['spec']['hostname']}.{domain}"

    def _mounts(self, pod):
        """Make the pod's volumes, apply its fsGroup, and return the options that mount them."""
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        secrets, options, contents = self._namespace.all("secrets"), [], {}
        for mount in pod["spec"]["containers"][0]["volumeMounts"]:
            volume, path, content = volumes[mount["name"]], mount["mountPath"], ({}, 0)
            if secret := volume.get("secret"):
                source = f"secret-{secret['secretName']}"
                content = (secrets[secret["secretName"]]["data"], secret["defaultMode"])
            elif claim := volume.get("persistentVolumeClaim"):
                source = claim["claimName"]
            elif volume["emptyDir"].get("medium") == "Memory":
                options.append(f"--tmpfs={path}:mode=1777,size={_bytes(volume['emptyDir']['sizeLimit'])}")
                continue
            else:
                source = f"{pod['metadata']['uid']}-{volume['name']}"
            source = docker("volume", "create", f"--label={self._own}", f"{self._own}-{source}").strip()
            contents[source] = content
            # Unlike Docker, Kubernetes gives a volume nothing of the image's folder, nor its owner.
            options.append(f"--mount=src={source},dst={path},volume-nocopy,ro={mount.get('readOnly', False)}")
        docker(
            *("run", "--rm", "--interactive", "--user=0", "--network=none", f"--label={self._own}"),
            *(f"--volume={source}:/volumes/{source}" for source in contents),
            *(self._image, "python", "-c", _PREPARE_VOLUMES, pod["spec"]["securityContext"]["fsGroup"]),
            input=json.dumps(contents),
        )
        return options

    def _start(self, pod):
        (container,), spec, ip = pod["spec"]["containers"], pod["spec"], next(self._unused_ips)
        assert set(container) <= _KNOWN_FIELDS
        env = {}
        for variable in container["env"]:
            if "valueFrom" in variable:
                part, field = variable["valueFrom"]["fieldRef"]["fieldPath"].split(".")
                env[variable["name"]] = pod[part][field]
            else:
                env[variable["name"]] = variable["value"]
        words = [*container["command"], *container["args"]]
        program, *arguments = (re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in words)
        ids, limits = spec["securityContext"], container["securityContext"]
        memory = _bytes(container["resources"]["limits"]["memory"])
        name = f"{self._own}-{pod['metadata']['name']}"
        docker(
            *("run", "--detach", f"--name={name}", f"--hostname={spec['hostname']}"),
            *self._network_options(ip),
            *(f"--network-alias={alias}" for alias in self._dns_names(pod)),
            *self._mounts(pod),
            *(f"--env={key}={value}" for key, value in env.items()),
            *(f"--user={ids['runAsUser']}:{ids['runAsGroup']}", f"--group-add={ids['fsGroup']}"),
            *(f"--cap-drop={capability}" for capability in limits["capabilities"]["drop"]),
            f"--security-opt=no-new-privileges={not limits['allowPrivilegeEscalation']}",
            f"--read-only={limits['readOnlyRootFilesystem']}",
            f"--init={spec.get('shareProcessNamespace', False)}",
            *(f"--memory={memory}", f"--memory-swap={memory}"),
            *(f"--entrypoint={program}", "--pull=never", container["image"], *arguments),
        )
        return Running(pod, name, ip)
