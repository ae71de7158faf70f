"""A real Kubernetes control plane on loopback, with no scheduler and no kubelet, and Helm to talk to it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from embedps_server.machine.addresses import reserve_ports
from tests.support.waiting import wait_until

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "embedps"
_CONTROLLERS = "statefulset,serviceaccount,disruption,garbagecollector"


class Refused(Exception):
    """A program failed. The message is what it printed."""


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command, stdin="", env=None):
    done = subprocess.run(list(map(str, command)), input=stdin, env=env, capture_output=True, text=True)
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """A developer's own cluster must not be what it talks to."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
    env["KUBECONFIG"] = str(kubeconfig)
    if values is None:
        return run("helm", *arguments, env=env)
    return run("helm", *arguments, "--values=-", stdin=json.dumps(values), env=env)


def render(values):
    """The objects that `helm template` prints."""
    return list(filter(None, yaml.safe_load_all(helm("template", "embedps", CHART, values=values))))


def selects(selector, labelled):
    return selector.items() <= labelled["metadata"]["labels"].items()


class Namespace:
    """A new one, which enforces the restricted Pod Security level."""

    def __init__(self, kubeconfig):
        self._kubeconfig = kubeconfig
        self.name = f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}}
        )
        wait_until(lambda: self.all("serviceaccounts"), "the default service account")

    def kubectl(self, *arguments, stdin=""):
        cache = self._kubeconfig.with_name("cache")
        options = (f"--kubeconfig={self._kubeconfig}", f"--cache-dir={cache}", f"--namespace={self.name}")
        return run("kubectl", *options, *arguments, stdin=stdin)

    def helm(self, *arguments, values=None):
        return helm(f"--namespace={self.name}", *arguments, values=values, kubeconfig=self._kubeconfig)

    def install(self, values, release="embedps"):
        """Install or upgrade, and return what Helm prints."""
        return self.helm("upgrade", "--install", release, CHART, values=values)

    def apply(self, *objects):
        self.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all(objects))

    def all(self, kind):
        items = json.loads(self.kubectl("get", kind, "--output=json"))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def pods(self, count):
        """Wait until the StatefulSet controller has made this many."""
        try:
            return wait_until(lambda: len(pods := self.all("pods")) == count and pods, f"{count} pods")
        except AssertionError:
            print(self.kubectl("get", "events"))
            raise

    def report_running(self, pod, ready):
        """Say what a kubelet would."""
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}
        # With its uid, so that a successor of the same name is not taken for it.
        patch = json.dumps({"metadata": {"uid": pod["metadata"]["uid"]}, "status": status})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", f"--patch={patch}")


@contextlib.contextmanager
def control_plane(folder):
    """Run etcd, kube-apiserver and kube-controller-manager, and give the path of a kubeconfig."""
    need("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm", "openssl")
    port, reservations = reserve_ports(3)
    etcd, peer = f"http://127.0.0.1:{port + 1}", f"http://127.0.0.1:{port + 2}"
    token, key, kubeconfig = secrets.token_hex(16), folder / "accounts.key", folder / "kubeconfig"
    run("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(yaml.safe_dump(config))

    with contextlib.ExitStack() as stack:
        for reservation in reservations:
            stack.enter_context(reservation)
        processes = {}

        def start(program, *arguments):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            processes[program] = subprocess.Popen([program, *arguments], stdout=log, stderr=log)
            stack.enter_context(processes[program])
            stack.callback(processes[program].kill)

        def is_ready():
            for program, process in processes.items():
                assert process.poll() is None, (folder / f"{program}.log").read_text()
            with contextlib.suppress(Refused):
                return run("kubectl", f"--kubeconfig={kubeconfig}", "get", "--raw=/readyz")

        start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            # Or it looks for the machine's outside address, and refuses to advertise loopback.
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        wait_until(is_ready, "kube-apiserver")
        start(
            "kube-controller-manager",
            f"--kubeconfig={kubeconfig}",
            f"--controllers={_CONTROLLERS}",
            "--secure-port=0",
            "--leader-elect=false",
        )
        yield kubeconfig
