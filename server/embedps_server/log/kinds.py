"""Every kind of frame and every type of file. These numbers are stored: see docs/formats.md."""

# Records of a journal. Those of calls are 1 to 5: see `store.stored_sessions`.
RETIRE, INHERIT, TERM, DIGEST, EXPIRE, REGISTER, COMMIT, CONTINUED = 11, 12, 13, 14, 15, 16, 17, 18
# Frames of the other files.
MESSAGE, CHUNK = 19, 20

JOURNAL_FILE = b"JRNL"
SNAPSHOT_FILE = b"SNAP"
RESTORE_FILE = b"RSTR"
CATALOG_FILE = b"CTLG"
MANIFEST_FILE = b"MNFT"
PART_FILE = b"PART"
