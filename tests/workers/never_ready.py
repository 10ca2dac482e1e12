"""A worker that imports this never gets as far as answering."""

import threading

threading.Event().wait()
