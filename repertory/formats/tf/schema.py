"""The fields of TensorFlow's messages that we read. All others are skipped."""

from __future__ import annotations

import functools
from typing import Any

from repertory.kernels._schema import message_classes

DATA_TYPES = [
    "invalid",
    "float",
    "double",
    "int32",
    "uint8",
    "int16",
    "int8",
    "string",
    "complex64",
    "int64",
    "bool",
    "qint8",
    "quint8",
    "qint32",
    "bfloat16",
    "qint16",
    "quint16",
    "uint16",
    "complex128",
    "half",
    "resource",
    "variant",
    "uint32",
    "uint64",
    "float8_e5m2",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
    "float8_e5m2fnuz",
    "int4",
    "uint4",
    "int2",
    "uint2",
    "float4_e2m1fn",
]
"""By number."""
BFLOAT16 = DATA_TYPES.index("bfloat16")
REFERENCE_OFFSET = 100

# Attr maps are declared as lists of entries, which are the same on disk and quicker to read.
# A function's nodes are left as bytes, since most of a file's functions are never called.
# `content_number` is ours: from 1, which of the contents that parsing set aside is the tensor's.
_SCHEMA = """
message Dim { int64 size = 1; }
message Shape { repeated Dim dim = 2; bool unknown_rank = 3; }
message Tensor {
  DataType dtype = 1; Shape tensor_shape = 2; bytes tensor_content = 4;
  repeated float float_val = 5; repeated double double_val = 6; repeated int32 int_val = 7;
  repeated bytes string_val = 8; repeated float scomplex_val = 9; repeated int64 int64_val = 10;
  repeated bool bool_val = 11; repeated double dcomplex_val = 12; repeated int32 half_val = 13;
  repeated uint32 uint32_val = 16; repeated uint64 uint64_val = 17;
  uint32 content_number = 1000;
}
message AttrList {
  repeated bytes s = 2; repeated int64 i = 3; repeated float f = 4; repeated bool b = 5;
  repeated DataType type = 6; repeated Shape shape = 7; repeated Tensor tensor = 8;
  repeated FunctionName func = 9;
}
message AttrValue {
  oneof value {
    AttrList list = 1; bytes s = 2; int64 i = 3; float f = 4; bool b = 5; DataType type = 6;
    Shape shape = 7; Tensor tensor = 8; string placeholder = 9; FunctionName func = 10;
  }
}
message Attr { string key = 1; AttrValue value = 2; }
message FunctionName { string name = 1; repeated Attr attr = 2; }
message Node { string name = 1; string op = 2; repeated string input = 3; repeated Attr attr = 5; }
message Argument {
  string name = 1; DataType type = 3; string type_attr = 4; string number_attr = 5;
  string type_list_attr = 6;
}
message DeclaredAttr { string name = 1; AttrValue default_value = 3; }
message Op {
  string name = 1; repeated Argument input_arg = 2; repeated Argument output_arg = 3;
  repeated DeclaredAttr attr = 4;
}
message Pair { string key = 1; string value = 2; }
message Function {
  Op signature = 1; repeated bytes node_def = 3; repeated Pair ret = 4; repeated Attr attr = 5;
  repeated Pair control_ret = 6;
}
message RegisteredGradient { string gradient_func = 1; string registered_op_type = 2; }
message Library {
  repeated Function function = 1; repeated RegisteredGradient registered_gradients = 3;
}
message Versions { int32 producer = 1; }
message GraphDef { repeated Node node = 1; Library library = 2; Versions versions = 4; }

message Sparse {
  string values_tensor_name = 1; string indices_tensor_name = 2;
  string dense_shape_tensor_name = 3;
}
message Composite { repeated TensorInfo components = 2; }
message TensorInfo {
  DataType dtype = 2; Shape tensor_shape = 3;
  oneof encoding { string name = 1; Sparse coo_sparse = 4; Composite composite_tensor = 5; }
}
message Signature {
  map<string, TensorInfo> inputs = 1; map<string, TensorInfo> outputs = 2;
  map<string, Tensor> defaults = 4;
}
message Asset { TensorInfo tensor_info = 1; string filename = 2; }
message NodeList { repeated string value = 1; }
message Packed { string type_url = 1; bytes value = 2; Asset asset = 3; }
message PackedList { repeated Packed value = 1; }
message BytesList { repeated bytes value = 1; }
message Collection { NodeList node_list = 1; BytesList bytes_list = 2; PackedList any_list = 5; }
message Partition {
  string full_name = 1; repeated int64 full_shape = 2; repeated int64 var_offset = 3;
  repeated int64 var_shape = 4;
}
message Variable {
  string variable_name = 1; string initializer_name = 2; Partition save_slice_info_def = 4;
}
message Nothing {}
message Values { repeated Structure values = 1; }
message Structure { Nothing none_value = 1; Values list_value = 51; Values tuple_value = 52; }
message ConcreteFunction { repeated int32 bound_inputs = 2; Structure output_signature = 4; }
message Captured { string name = 1; string concrete_function = 2; }
message Child { int32 node_id = 1; string local_name = 2; }
message BareFunction { string concrete_function_name = 1; }
message Object {
  repeated Child children = 1; BareFunction bare_concrete_function = 8;
  Captured captured_tensor = 12;
}
message ObjectGraph {
  repeated Object nodes = 1; map<string, ConcreteFunction> concrete_functions = 2;
}
message Saver { string filename_tensor_name = 1; string restore_op_name = 3; }
message MetaInfo { repeated string tags = 4; string tensorflow_version = 5; }
message MetaGraph {
  MetaInfo meta_info_def = 1; GraphDef graph_def = 2; Saver saver_def = 3;
  map<string, Collection> collection_def = 4; map<string, Signature> signature_def = 5;
  repeated Asset asset_file_def = 6; ObjectGraph object_graph_def = 7;
}
message SavedModel { int64 saved_model_schema_version = 1; repeated MetaGraph meta_graphs = 2; }

message CheckpointHeader { int32 num_shards = 1; int32 endianness = 2; }
message Extent { int64 start = 1; oneof has_length { int64 length = 2; } }
message Slice { repeated Extent extent = 1; }
message CheckpointEntry {
  DataType dtype = 1; Shape shape = 2; int32 shard_id = 3; int64 offset = 4; int64 size = 5;
  fixed32 crc32c = 6; repeated Slice slices = 7;
}
"""


@functools.cache
def messages(*, for_text: bool = False) -> Any:
    """A namespace of the message classes. The text format cannot leave nodes as bytes."""
    schema = _SCHEMA.replace("bytes node_def", "Node node_def") if for_text else _SCHEMA
    labels = [f"DT_{name.upper()} = {number};" for number, name in enumerate(DATA_TYPES)]
    labels += [
        f"DT_{name.upper()}_REF = {number + REFERENCE_OFFSET};"
        for number, name in enumerate(DATA_TYPES)
    ]
    return message_classes("repertory.tf", f"enum DataType {{ {' '.join(labels)} }} {schema}")
