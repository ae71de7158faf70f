"""Run a node for psctl up or psctl join, in the foreground or in the background."""

import signal
import time

import typer

from embedps_server.cli import exit_codes
from embedps_server.cli.output import printer
from embedps_server.cli.output.log_records import print_records
from embedps_server.launch import logs
from embedps_server.launch.launcher import Launcher
from embedps_server.launch.settings import LaunchSettings


def run_node(launch: LaunchSettings) -> None:
    if launch.owner is None or (launch.cluster and launch.cluster.ray_address):
        _start_and_return(launch)
    else:
        _run_in_foreground(launch)


def _start_and_return(launch: LaunchSettings) -> None:
    launcher = Launcher(launch)
    try:
        printer.result(launcher.wait_ready(printer.note, until_listening=True))
    except BaseException:
        launcher.stop()
        raise
    if launch.cluster and launch.cluster.ray_address:
        launcher.wait()


def _run_in_foreground(launch: LaunchSettings) -> None:
    """Print the node's logs until it ends."""
    follower = logs.Follower(launch.node.logs, lines=0)
    follower.poll()
    launcher = Launcher(launch)
    signal.signal(signal.SIGTERM, lambda *_: launcher.ask_to_stop())
    signal.signal(signal.SIGINT, lambda *_: launcher.interrupt())
    logged: list[str] = []

    def show(news: str) -> None:
        records = follower.poll()
        print_records(records)
        logged.extend(record.message for record in records)
        # On a full disk, it has not reached the log.
        if not news.endswith(tuple(logged)):
            printer.result(news)

    if ready := launcher.wait_ready(show):
        show(ready)
        while launcher.exit_code() is None:
            print_records(follower.poll())
            time.sleep(0.2)
    print_records(follower.poll())
    if launcher.wait():
        raise typer.Exit(exit_codes.FAILED)
