"""Print the path of the nats-server that handfast would use, after fetching one if the machine has none."""

import os
import sys

from handfast import HandfastError
from handfast.bus.server.binary import find_server


def report_progress(message: str) -> None:
    print(message, file=sys.stderr)


if __name__ == "__main__":
    try:
        print(find_server(os.environ.get("HANDFAST_NATS_SERVER"), report_progress).absolute())
    except HandfastError as error:
        sys.exit(str(error))
