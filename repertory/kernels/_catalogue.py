"""What each family's module defines, so that it can be imported only when that is needed."""

ON_FIRST_USE = {
    "activations": """
        BiasAdd BiasAddGrad BiasAddV1 Elu EluGrad LeakyRelu LeakyReluGrad LogSoftmax Relu Relu6
        Relu6Grad ReluGrad Selu SeluGrad Softmax SoftmaxCrossEntropyWithLogits Softplus SoftplusGrad
        Softsign SoftsignGrad SparseSoftmaxCrossEntropyWithLogits _LabelMask
    """,
    "aliases": """
        ApproxTopK DataFormatDimMap DataFormatVecPermute FakeParam InplaceAdd InplaceSub
        InplaceUpdate ParallelConcat ScatterNdNonAliasingAdd SparseMatMul ToBool XlaDynamicSlice
        XlaDynamicUpdateSlice
    """,
    "alignments": "Addons>GatherTree CTCLoss GatherTree _CTCLoss",
    "arithmetic": """
        Abs AccumulateNV2 Add AddN AddV2 Ceil ClipByValue Floor Maximum Minimum Mul Neg Pow RealDiv
        Rint Round Sign Square SquaredDifference Sub
    """,
    "audio": "AudioSpectrogram DecodeWav EncodeWav Mfcc",
    "bitwise": "BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift PopulationCount RightShift",
    "boxes": """
        CombinedNonMaxSuppression NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3
        NonMaxSuppressionV4 NonMaxSuppressionV5 NonMaxSuppressionWithOverlaps
    """,
    "broadcasting": "BroadcastGradientArgs _SumToShape",
    "calls": """
        PartitionedCall RemoteCall StatefulPartitionedCall SymbolicGradient _Call _Recv _RemoteStart
        _RemoteWait _Send
    """,
    "casts": "Angle Bitcast Cast CheckNumerics CheckNumericsV2 Complex ComplexAbs Conj Imag Real",
    "colours": "AdjustContrastv2 AdjustHue AdjustSaturation HSVToRGB RGBToHSV",
    "comparisons": """
        ApproximateEqual Equal Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual LogicalAnd
        LogicalNot LogicalOr NotEqual Select SelectV2
    """,
    "control_flow": "Case If StatelessCase StatelessIf StatelessWhile While _ShortCutIf",
    "convolution": """
        Conv Conv2D Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv2DBackpropInput
        Conv2DBackpropInputV2 Conv3D Conv3DBackpropFilter Conv3DBackpropFilterV2 Conv3DBackpropInput
        Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
        DepthwiseConv2dNativeBackpropInput _ConvBackpropFilter _ConvBackpropInput
    """,
    "counting": "Bincount Bucketize DenseBincount HistogramFixedWidth LowerBound UpperBound",
    "ctc": "CTCBeamSearchDecoder CTCGreedyDecoder",
    "decimals": "",
    "decompositions": "Cholesky Qr SelfAdjointEigV2 Svd _Cholesky _Eigh _Reduced",
    "diagnostics": "Assert Print PrintV2 Timestamp",
    "diagonals": """
        Diag DiagPart MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3
        MatrixDiagV2 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3
    """,
    "division": "Div DivNoNan FloorDiv FloorMod Mod MulNoNan TruncateDiv TruncateMod Xdivy",
    "eight_bit": """
        QuantizeDownAndShrinkRange QuantizedAdd QuantizedAvgPool QuantizedBiasAdd QuantizedConcat
        QuantizedConv2D QuantizedMatMul QuantizedMaxPool QuantizedMul QuantizedRelu QuantizedRelu6
        QuantizedReshape RequantizationRange Requantize _FromZero _Rescale
    """,
    "einsum": "Einsum _Einsum",
    "examples": "ParseExample ParseExampleV2 ParseSingleExample",
    "fake_quantization": """
        FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars
        FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannel
        FakeQuantWithMinMaxVarsPerChannelGradient
    """,
    "features": "RaggedCross SparseCross SparseCrossHashed SparseCrossV2",
    "fft": """
        FFT FFT2D FFT3D IFFT IFFT2D IFFT3D IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D _FitTrailing
        _HalfSpectrumWeights _RealFFT _RealIFFT
    """,
    "filling": "Empty Fill LinSpace OneHot OnesLike Range ZerosLike",
    "fused": """
        BatchNormWithGlobalNormalization FusedPadConv2D FusedResizeAndPadConv2D _FusedBatchNormEx
        _FusedConv2D _FusedDepthwiseConv2dNative _FusedMatMul
    """,
    "gathering": "Gather GatherNd GatherV2 _GatherGrad",
    "glimpses": "ExtractGlimpseV2",
    "hashing": "Fingerprint StringToHashBucket StringToHashBucketFast StringToHashBucketStrong",
    "image_files": """
        DecodeAndCropJpeg DecodeBmp DecodeGif DecodeImage DecodeJpeg DecodePng DecodeWebP EncodeJpeg
        EncodeJpegVariableQuality EncodePng ExtractJpegShape
    """,
    "images": """
        CropAndResize CropAndResizeGradBoxes CropAndResizeGradImage ResizeArea ResizeBicubic
        ResizeBicubicGrad ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor
        ResizeNearestNeighborGrad ScaleAndTranslate ScaleAndTranslateGrad _ResizeAreaGrad
    """,
    "joining": "Concat ConcatOffset ConcatV2 Pack Split SplitV Tile Unpack",
    "linalg": """
        Cross LogMatrixDeterminant MatrixDeterminant MatrixInverse MatrixSolve MatrixTriangularSolve
        _MatrixSolve
    """,
    "lists": """
        EmptyTensorList TensorListConcat TensorListConcatLists TensorListConcatV2
        TensorListElementShape TensorListFromTensor TensorListGather TensorListGetItem
        TensorListLength TensorListPopBack TensorListPushBack TensorListReserve TensorListResize
        TensorListScatter TensorListScatterIntoExistingList TensorListScatterV2 TensorListSetItem
        TensorListSplit TensorListStack _TensorListClear
    """,
    "loaded": "_CustomGradient _RoundToBfloat16",
    "matmul": "BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul",
    "matrix_functions": """
        BandedTriangularSolve Eig Lu MatrixLogarithm MatrixSolveLs MatrixSquareRoot
        TridiagonalMatMul TridiagonalSolve
    """,
    "normalization": """
        FusedBatchNorm FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 FusedBatchNormV2
        FusedBatchNormV3 LRN LRNGrad _NeighbourSum
    """,
    "numpy_calls": "_Convolve _LogAddExp _NumPy _Require _SmoothUfunc _Ufunc",
    "optimizers": """
        ResourceApplyAdaMax ResourceApplyAdadelta ResourceApplyAdagrad ResourceApplyAdagradV2
        ResourceApplyAdam ResourceApplyAdamWithAmsgrad ResourceApplyCenteredRMSProp
        ResourceApplyFtrl ResourceApplyFtrlV2 ResourceApplyGradientDescent
        ResourceApplyKerasMomentum ResourceApplyMomentum ResourceApplyProximalAdagrad
        ResourceApplyProximalGradientDescent ResourceApplyRMSProp ResourceSparseApplyAdadelta
        ResourceSparseApplyAdagrad ResourceSparseApplyAdagradV2 ResourceSparseApplyCenteredRMSProp
        ResourceSparseApplyFtrl ResourceSparseApplyFtrlV2 ResourceSparseApplyKerasMomentum
        ResourceSparseApplyMomentum ResourceSparseApplyProximalAdagrad
        ResourceSparseApplyProximalGradientDescent ResourceSparseApplyRMSProp
    """,
    "optionals": "OptionalFromValue OptionalGetValue OptionalHasValue OptionalNone",
    "outlines": "DrawBoundingBoxes DrawBoundingBoxesV2",
    "padding": "MirrorPad MirrorPadGrad Pad PadV2",
    "patches": """
        Dilation2D Dilation2DBackpropFilter Dilation2DBackpropInput ExtractImagePatches
        ExtractVolumePatches _DilationChange _SumPatches
    """,
    "pooling": """
        AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad MaxPool MaxPool3D MaxPool3DGrad
        MaxPool3DGradGrad MaxPoolGrad MaxPoolGradGrad MaxPoolGradGradV2 MaxPoolGradV2
        MaxPoolGradWithArgmax MaxPoolV2 MaxPoolWithArgmax
    """,
    "python_call": "_Kernel _PureKernel _RunKernel _SmoothKernel _SmoothPureKernel",
    "quantization": """
        Dequantize QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3
        QuantizeAndDequantizeV4 QuantizeAndDequantizeV4Grad QuantizeV2
    """,
    "ragged": "RaggedGather RaggedRange RaggedTensorToSparse RaggedTensorToTensor",
    "ragged_variants": "RaggedTensorFromVariant RaggedTensorToVariant",
    "random": """
        Multinomial RandomShuffle RandomStandardNormal RandomUniform RandomUniformInt
        StatelessMultinomial StatelessRandomGetAlg StatelessRandomGetKeyCounter
        StatelessRandomGetKeyCounterAlg StatelessRandomNormal StatelessRandomNormalV2
        StatelessRandomUniform StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2
        StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2
        StatelessShuffle StatelessTruncatedNormal StatelessTruncatedNormalV2 TruncatedNormal
    """,
    "recurrent": "BlockLSTM BlockLSTMV2 GRUBlockCell LSTMBlockCell",
    "reductions": """
        All Any ArgMax ArgMin EuclideanNorm L2Loss Max Mean Min Prod Sum _ArgMax _ArgMin _AxesLast
        _KeptShape
    """,
    "regexes": "RegexFullMatch RegexReplace StaticRegexFullMatch StaticRegexReplace",
    "reordering": """
        BatchToSpace BatchToSpaceND DepthToSpace Reverse ReverseSequence ReverseV2 Roll SpaceToBatch
        SpaceToBatchND SpaceToDepth
    """,
    "sampling": """
        RandomGamma RandomPoisson RandomPoissonV2 RngReadAndSkip StatelessRandomGammaV2
        StatelessRandomGammaV3 StatelessRandomPoisson
    """,
    "scans": "Cumprod Cumsum CumulativeLogsumexp _Cummax _Cummin _Recurrence",
    "scattering": """
        DynamicPartition DynamicStitch ParallelDynamicStitch ScatterNd TensorScatterAdd
        TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate _DropOverwritten
    """,
    "scientific": """
        BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1
        BesselK1e BesselY0 BesselY1 Betainc Dawsn Expint FresnelCos FresnelSin Igamma IgammaGradA
        Igammac RandomGammaGrad Spence
    """,
    "scripts": "UnicodeScript",
    "segments": """
        SegmentMax SegmentMaxV2 SegmentMean SegmentMin SegmentMinV2 SegmentProd SegmentProdV2
        SegmentSum SegmentSumV2 SparseSegmentMean SparseSegmentMeanGrad SparseSegmentMeanGradV2
        SparseSegmentMeanWithNumSegments SparseSegmentSqrtN SparseSegmentSqrtNGrad
        SparseSegmentSqrtNGradV2 SparseSegmentSqrtNWithNumSegments SparseSegmentSum
        SparseSegmentSumGrad SparseSegmentSumGradV2 SparseSegmentSumWithNumSegments
        UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum _SegmentMeanV2
        _SegmentSqrtN _SegmentSqrtNV2
    """,
    "sequence_examples": "ParseSequenceExampleV2 ParseSingleSequenceExample",
    "sets": "ListDiff Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 UnravelIndex Where",
    "shape_patterns": "_ExpectShapes",
    "shapes": """
        BroadcastArgs BroadcastTo ConjugateTranspose Copy CopyHost DebugGradientIdentity
        DebugIdentity DebugIdentityV2 DeepCopy EnsureShape ExpandDims GuaranteeConst
        InvertPermutation PlaceholderWithDefault PreventGradient Rank Reshape Shape ShapeN Size
        Squeeze Transpose
    """,
    "slicing": "Slice StridedSlice StridedSliceGrad TensorStridedSliceUpdate",
    "sorting": "InTopK InTopKV2 NthElement TopK TopKV2 _ArgSort _Pick _Sort _Unpick",
    "sparse": """
        RaggedBincount RaggedFillEmptyRows RaggedFillEmptyRowsGrad SparseBincount SparseConcat
        SparseFillEmptyRows SparseFillEmptyRowsGrad SparseReorder SparseReshape SparseSlice
        SparseTensorDenseMatMul SparseToDense
    """,
    "sparse_math": """
        SparseAdd SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul SparseReduceMax
        SparseReduceMaxSparse SparseReduceSum SparseReduceSumSparse SparseSoftmax
        SparseSparseMaximum SparseSparseMinimum SparseSplit SparseTensorDenseAdd _SparseGroups
        _SparseShape
    """,
    "sparse_rows": """
        DenseCountSparseOutput DenseToDenseSetOperation DenseToSparseSetOperation EditDistance
        RaggedCountSparseOutput SetSize SparseCountSparseOutput SparseToSparseSetOperation
    """,
    "special": "Digamma Erf Erfc Erfinv Lgamma Ndtri NextAfter Polygamma Zeta",
    "strings": """
        AsString DecodeBase64 DecodePaddedRaw DecodeRaw EncodeBase64 ReduceJoin StringJoin
        StringLength StringLower StringStrip StringToNumber StringUpper Substr UnsortedSegmentJoin
    """,
    "structure": """
        Const FindDeviceOp Identity IdentityN NoOp Placeholder Snapshot StopGradient _Arg
        _ArrayToList _ListToArray
    """,
    "subarrays": """
        _DynamicSlice _Index _IndexUpdate _OverlapAdd _Row _SetRow _Slice _SliceUpdate
        _SlidingWindows
    """,
    "subwords": """
        SentencepieceDetokenizeOp SentencepieceIdToStringOp SentencepieceOp
        SentencepieceStringToIdOp SentencepieceTokenizeOp SentencepieceVocabSizeOp
        WordpieceTokenizeWithOffsets _SentencepieceDetokenizeOp _SentencepieceIdToStringOp
        _SentencepieceStringToIdOp _SentencepieceTokenizeOp _SentencepieceVocabSizeOp
        _WordpieceTokenizeWithOffsets
    """,
    "tables": """
        AnonymousHashTable AnonymousMutableDenseHashTable AnonymousMutableHashTable
        AnonymousMutableHashTableOfTensors HashTable HashTableV2 InitializeTable InitializeTableV2
        LookupTableExport LookupTableExportV2 LookupTableFind LookupTableFindV2 LookupTableImport
        LookupTableImportV2 LookupTableInsert LookupTableInsertV2 LookupTableRemoveV2
        LookupTableSize LookupTableSizeV2 MutableDenseHashTableV2 MutableHashTable
        MutableHashTableOfTensors MutableHashTableOfTensorsV2 MutableHashTableV2 _TableExport
        _TableFind _TableSize
    """,
    "tapes": "_EmptyTape _NoGradient _TapePop _TapePopOr _TapePush",
    "text_formats": "DecodeCSV DecodeCompressed StringFormat",
    "text_splitting": """
        CaseFoldUTF8 NormalizeUTF8 RegexSplitWithOffsets TFText>RoundRobinTrim
        TFText>WhitespaceTokenizeWithOffsetsV2
    """,
    "tokens": """
        StringNGrams StringSplit StringSplitV2 UnicodeDecode UnicodeDecodeWithOffsets UnicodeEncode
        UnicodeTranscode
    """,
    "transcendental": """
        Acos Acosh Asin Asinh Atan Atan2 Atanh Cos Cosh Exp Expm1 Inv InvGrad Log Log1p Reciprocal
        ReciprocalGrad Rsqrt RsqrtGrad Sigmoid SigmoidGrad Sin Sinh Sqrt SqrtGrad Tan Tanh TanhGrad
        Xlog1py Xlogy
    """,
    "variable_parts": """
        DisableCopyOnRead ResourceGather ResourceGatherNd ResourceScatterAdd ResourceScatterDiv
        ResourceScatterMax ResourceScatterMin ResourceScatterMul ResourceScatterNdAdd
        ResourceScatterNdMax ResourceScatterNdMin ResourceScatterNdSub ResourceScatterNdUpdate
        ResourceScatterSub ResourceScatterUpdate ResourceStridedSliceAssign VarIsInitializedOp
        VariableShape
    """,
    "variables": """
        AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp VarHandleOp Variable
        VariableV2
    """,
    "warping": "ImageProjectiveTransformV2 ImageProjectiveTransformV3 _ProjectedPixels",
}

# A peer may send one of these before any op of its module has been used.
VARIANTS = {
    "GradientRule": "python_call",
    "Optional": "containers",
    "PythonCallee": "python_call",
    "PythonTree": "python_values",
    "Table": "tables",
    "Tape": "tapes",
    "TensorList": "containers",
}
