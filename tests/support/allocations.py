"""What a piece of work leaves allocated."""

import gc
import sys
import tracemalloc


def bytes_kept_by(work):
    """Without the collector's help, so that a reference cycle shows too."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        work()
        # Python's own caches hold up to half a megabyte, by what ran before: attribute names, and freed
        # tuples until a full collection. This collection frees nothing else.
        sys._clear_type_cache()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
