from eventcap.datasets.shards.read import open_folder as open_folder
