import os

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
