"""The modules that most programs never need, and the ops that each one registers."""

ON_FIRST_USE = {
    "_schema": "",
    "aliases": """
        ApproxTopK DataFormatDimMap DataFormatVecPermute FakeParam InplaceAdd InplaceSub
        InplaceUpdate ParallelConcat ScatterNdNonAliasingAdd SparseMatMul ToBool XlaDynamicSlice
        XlaDynamicUpdateSlice
    """,
    "audio": "AudioSpectrogram DecodeWav EncodeWav Mfcc",
    "boxes": """
        CombinedNonMaxSuppression NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3
        NonMaxSuppressionV4 NonMaxSuppressionV5 NonMaxSuppressionWithOverlaps
    """,
    "colours": "AdjustContrastv2 AdjustHue AdjustSaturation HSVToRGB RGBToHSV",
    "convolution": """
        Conv Conv2D Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv2DBackpropInput
        Conv2DBackpropInputV2 Conv3D Conv3DBackpropFilter Conv3DBackpropFilterV2 Conv3DBackpropInput
        Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
        DepthwiseConv2dNativeBackpropInput _ConvBackpropFilter _ConvBackpropInput
    """,
    "convolving": "",
    "counting": "Bincount Bucketize DenseBincount HistogramFixedWidth LowerBound UpperBound",
    "ctc": "CTCBeamSearchDecoder CTCGreedyDecoder",
    "decompositions": "Cholesky Qr SelfAdjointEigV2 Svd _Cholesky _Eigh _Reduced",
    "diagonals": """
        Diag DiagPart MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3
        MatrixDiagV2 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3
    """,
    "examples": "ParseExample ParseExampleV2 ParseSingleExample",
    "extras": "",
    "fake_quantization": """
        FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars
        FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannel
        FakeQuantWithMinMaxVarsPerChannelGradient
    """,
    "features": "RaggedCross SparseCross SparseCrossHashed SparseCrossV2",
    "fft": """
        FFT FFT2D FFT3D IFFT IFFT2D IFFT3D IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D _FitTrailing
        _HalfSpectrumWeights
    """,
    "fused": """
        BatchNormWithGlobalNormalization FusedPadConv2D FusedResizeAndPadConv2D _FusedBatchNormEx
        _FusedConv2D _FusedDepthwiseConv2dNative _FusedMatMul
    """,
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
    "matrix_functions": """
        BandedTriangularSolve Eig Lu MatrixLogarithm MatrixSolveLs MatrixSquareRoot
        TridiagonalMatMul TridiagonalSolve
    """,
    "normalization": """
        FusedBatchNorm FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 FusedBatchNormV2
        FusedBatchNormV3 LRN LRNGrad _NeighbourSum
    """,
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
    "patches": """
        Dilation2D Dilation2DBackpropFilter Dilation2DBackpropInput ExtractImagePatches
        ExtractVolumePatches _DilationChange _SumPatches
    """,
    "pooling": """
        AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad MaxPool MaxPool3D MaxPool3DGrad
        MaxPool3DGradGrad MaxPoolGrad MaxPoolGradGrad MaxPoolGradGradV2 MaxPoolGradV2
        MaxPoolGradWithArgmax MaxPoolV2 MaxPoolWithArgmax
    """,
    "quantization": """
        Dequantize QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3
        QuantizeAndDequantizeV4 QuantizeAndDequantizeV4Grad QuantizeV2
    """,
    "ragged": "RaggedGather RaggedRange RaggedTensorToSparse RaggedTensorToTensor",
    "ragged_variants": "RaggedTensorFromVariant RaggedTensorToVariant",
    "recurrent": "BlockLSTM BlockLSTMV2 GRUBlockCell LSTMBlockCell",
    "regexes": "RegexFullMatch RegexReplace StaticRegexFullMatch StaticRegexReplace",
    "resampling": "",
    "sampling": """
        RandomGamma RandomPoisson RandomPoissonV2 RngReadAndSkip StatelessRandomGammaV2
        StatelessRandomGammaV3 StatelessRandomPoisson
    """,
    "scientific": """
        BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1
        BesselK1e BesselY0 BesselY1 Betainc Dawsn Expint FresnelCos FresnelSin Igamma IgammaGradA
        Igammac RandomGammaGrad Spence
    """,
    "scripts": "UnicodeScript",
    "sequence_examples": "ParseSequenceExampleV2 ParseSingleSequenceExample",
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
    "strings": """
        AsString DecodeBase64 DecodePaddedRaw DecodeRaw EncodeBase64 ReduceJoin StringJoin
        StringLength StringLower StringStrip StringToNumber StringUpper Substr UnsortedSegmentJoin
    """,
    "text_formats": "DecodeCSV DecodeCompressed StringFormat",
    "tokens": """
        StringNGrams StringSplit StringSplitV2 UnicodeDecode UnicodeDecodeWithOffsets UnicodeEncode
        UnicodeTranscode
    """,
    "warping": "ImageProjectiveTransformV2 ImageProjectiveTransformV3 _ProjectedPixels",
    "window_maxima": "",
    "windows": "",
}
