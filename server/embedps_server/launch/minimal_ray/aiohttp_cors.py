"""On the path of our Ray's processes, this hides a package by which Ray recognises `ray[default]`.

Ray has no setting for that. Its full agent takes port 52365 from whoever else runs Ray here, and in
Ray 2.52 it accepts jobs there without the token. The minimal one listens on nothing.
"""

raise ModuleNotFoundError("embedps runs Ray without its dashboard", name=__name__)
