import os

os.environ["IPUSIM_VERIFY"] = "1"  # check the IR after every pass
