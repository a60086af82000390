"""Keep WikiText-2 as plain files, from QWORKBENCH_WIKITEXT2 or else the hub. start points the workbench at them.

Reading the hub's tables, or the large training split, would cost each student's kernel memory that it cannot spare.
"""

import os
from pathlib import Path

from huggingface_hub import hf_hub_download
from pyarrow import parquet

folder = Path(__file__).with_name("wikitext-2")
folder.mkdir(exist_ok=True)
for split, name in {"validation": "wiki.valid.raw", "test": "wiki.test.raw"}.items():
    if given := os.environ.get("QWORKBENCH_WIKITEXT2"):
        content = (Path(given).expanduser() / name).read_bytes()
    else:
        table = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
        rows = parquet.read_table(hf_hub_download("Salesforce/wikitext", table, repo_type="dataset"))["text"]
        content = "".join(row or " \n" for row in rows.to_pylist()).encode()  # the hub has emptied the blank lines
    (folder / name).write_bytes(content)
