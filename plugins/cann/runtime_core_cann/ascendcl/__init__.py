"""Python bindings for Huawei's runtime (AscendCL) and operator library (aclnn). Nothing here knows about models."""
