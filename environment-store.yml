# The S3 server that the tests of buckets run against. They install it.
channels:
  - conda-forge
dependencies:
  - seaweedfs=4.18
