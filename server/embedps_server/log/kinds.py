"""Every kind of frame and every type of file. These numbers are stored: see docs/formats.md."""

# Records of a journal.
OF_CALL = {"Lookup": 1, "Push": 2, "Put": 3, "Erase": 4, "Clear": 5}
METHOD_OF = {kind: method for method, kind in OF_CALL.items()}
TERM, DIGEST, EXPIRE, REGISTER, COMMIT, CONTINUED = 13, 14, 15, 16, 17, 18
# Frames of the other files.
MESSAGE, CHUNK = 19, 20

JOURNAL_FILE = b"JRNL"
SNAPSHOT_FILE = b"SNAP"
RESTORE_FILE = b"RSTR"
CATALOG_FILE = b"CTLG"
MANIFEST_FILE = b"MNFT"
PART_FILE = b"PART"
