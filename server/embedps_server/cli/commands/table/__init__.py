"""psctl table: its commands, and what only they use."""

from embedps_server.cli.commands.table import changing, listing, rows, transfer
from embedps_server.cli.groups import command_group

# Otherwise a negative id would be an unknown option.
_TAKES_IDS = {"ignore_unknown_options": True}

app = command_group("Create, inspect, change, export and import tables.")
app.command("list")(listing.list_)
app.command()(changing.create)
app.command()(listing.describe)
app.command(context_settings=_TAKES_IDS)(rows.get)
app.command()(rows.hottest)
app.command(context_settings=_TAKES_IDS)(rows.nearest)
app.command()(changing.alter)
app.command()(transfer.export)
app.command("import")(transfer.import_)
app.command()(changing.drop)
