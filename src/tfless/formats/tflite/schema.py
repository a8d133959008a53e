"""The parts of TensorFlow Lite's schema that tfless reads, under the schema's own names."""

from typing import NamedTuple

from tfless.formats.tflite.flatbuffer import table

VERSION = 3
BLOCKWISE = 2  # A `details_type`.
SPARSE_CSR = 1  # A dimension's `format`.
INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "u1"}
PADDINGS = {0: "same", 1: "valid"}
ACTIVATIONS = {0: "linear", 1: "relu", 2: "relu_n1_to_1", 3: "relu6", 4: "tanh", 5: "sign_bit"}
PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}

# Both in the order of their numbers, which are not TensorFlow's.
_TENSOR_TYPES = """
float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant
uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
_BUILTIN_OPERATORS = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN
GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM
STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN
TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN
FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE
MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG
QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND
SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO
RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE
RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX
UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC
STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP
STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL
STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR
STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER
STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE
STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER
STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT
STABLEHLO_CBRT STABLEHLO_CASE
"""
TENSOR_TYPES = dict(enumerate(_TENSOR_TYPES.split()))
BUILTIN_OPERATORS = dict(enumerate(_BUILTIN_OPERATORS.split()))


@table("I>>>>->>>>")
class Model(NamedTuple):
    version: int = 0
    operator_codes: int = 0
    subgraphs: int = 0
    description: int = 0
    buffers: int = 0
    metadata_buffer: int = 0
    metadata: int = 0
    signature_defs: int = 0
    external_buffer_groups: int = 0
    external_buffers: int = 0


@table(">>>>>")
class SubGraph(NamedTuple):
    tensors: int = 0
    inputs: int = 0
    outputs: int = 0
    operators: int = 0
    name: int = 0


@table(">BI>>->>--I")
class Tensor(NamedTuple):
    shape: int = 0
    type: int = 0
    buffer: int = 0
    name: int = 0
    quantization: int = 0
    is_variable: int = 0
    sparsity: int = 0
    shape_signature: int = 0
    has_rank: int = 0
    variant_tensors: int = 0
    external_buffer: int = 0


@table(">QQ")
class Buffer(NamedTuple):
    """The bytes are `data` or, if `offset` is over 1, after the flatbuffer."""

    data: int = 0
    offset: int = 0
    size: int = 0


@table("IIQQ>")
class ExternalBuffer(NamedTuple):
    id: int = 0
    group: int = 0
    offset: int = 0
    length: int = 0
    packing: int = 0


@table(">")
class ExternalBufferGroup(NamedTuple):
    name: int = 0


@table("-->>B>i")
class QuantizationParameters(NamedTuple):
    min: int = 0
    max: int = 0
    scale: int = 0
    zero_point: int = 0
    details_type: int = 0
    details: int = 0
    quantized_dimension: int = 0


@table("iii>")
class BlockwiseQuantization(NamedTuple):
    """`scales` and `zero_points` are tensors of the same subgraph; -1 stands for zeros."""

    scales: int = 0
    zero_points: int = 0
    block_size: int = 0
    block_shape: int = 0


@table(">>>")
class SparsityParameters(NamedTuple):
    traversal_order: int = 0
    block_map: int = 0
    dim_metadata: int = 0


@table("BiB>B>")
class DimensionMetadata(NamedTuple):
    format: int = 0
    dense_size: int = 0
    array_segments_type: int = 0
    array_segments: int = 0
    array_indices_type: int = 0
    array_indices: int = 0


@table(">")
class IndexVector(NamedTuple):
    values: int = 0


@table("b>ii")
class OperatorCode(NamedTuple):
    """Old files set only the first code, so the larger one counts."""

    deprecated_builtin_code: int = 0
    custom_code: int = 0
    version: int = 1
    builtin_code: int = 0


@table("I>>->")
class Operator(NamedTuple):
    opcode_index: int = 0
    inputs: int = 0
    outputs: int = 0
    builtin_options_type: int = 0
    builtin_options: int = 0


@table(">I")
class Metadata(NamedTuple):
    name: int = 0
    buffer: int = 0


@table(">>>-I")
class SignatureDef(NamedTuple):
    inputs: int = 0
    outputs: int = 0
    signature_key: int = 0
    deprecated_tag: int = 0
    subgraph_index: int = 0


@table(">I")
class TensorMap(NamedTuple):
    name: int = 0
    tensor_index: int = 0


@table("BiiBii")
class Conv2DOptions(NamedTuple):
    padding: int = 0
    stride_w: int = 0
    stride_h: int = 0
    fused_activation_function: int = 0
    dilation_w_factor: int = 1
    dilation_h_factor: int = 1


@table("Bii-Bii")
class DepthwiseConv2DOptions(NamedTuple):
    padding: int = 0
    stride_w: int = 0
    stride_h: int = 0
    depth_multiplier: int = 0
    fused_activation_function: int = 0
    dilation_w_factor: int = 1
    dilation_h_factor: int = 1


@table("BiiB")
class TransposeConvOptions(NamedTuple):
    padding: int = 0
    stride_w: int = 0
    stride_h: int = 0
    fused_activation_function: int = 0


@table("BiiiBiii")
class Conv3DOptions(NamedTuple):
    padding: int = 0
    stride_d: int = 0
    stride_w: int = 0
    stride_h: int = 0
    fused_activation_function: int = 0
    dilation_d_factor: int = 1
    dilation_w_factor: int = 1
    dilation_h_factor: int = 1


@table("BB")
class FullyConnectedOptions(NamedTuple):
    fused_activation_function: int = 0
    weights_format: int = 0


@table("ii")
class GatherOptions(NamedTuple):
    axis: int = 0
    batch_dims: int = 0
