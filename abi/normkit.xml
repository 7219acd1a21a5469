<abi-corpus version='2.1' soname='libnormkit.so.0'>
  <elf-function-symbols>
    <elf-symbol name='normkit_batch_norm' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_batch_norm_backward' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_batch_norm_gradient_sums' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_batch_norm_merge_moments' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_batch_norm_moments' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_check_cuda' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_enums' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_group_norm' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_group_norm_backward' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_instance_norm' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_instance_norm_backward' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_isa' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_last_error' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_layer_norm' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_layer_norm_backward' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_pool_create' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_pool_destroy' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_pool_run' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_pool_threads' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_prepare' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_prepare_backward' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_rms_norm' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_rms_norm_backward' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_run' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='normkit_version' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
  </elf-function-symbols>
  <abi-instr address-size='64' path='enums.c' language='LANG_C11'>
    <enum-decl name='normkit_activation' id='8f2102d7'>
      <underlying-type type-id='9cac1fee'/>
      <enumerator name='NORMKIT_NO_ACTIVATION' value='0'/>
      <enumerator name='NORMKIT_RELU' value='1'/>
      <enumerator name='NORMKIT_LEAKY_RELU' value='2'/>
      <enumerator name='NORMKIT_SILU' value='3'/>
      <enumerator name='NORMKIT_GELU' value='4'/>
      <enumerator name='NORMKIT_SIGMOID' value='5'/>
    </enum-decl>
    <enum-decl name='normkit_backend' id='f73a9575'>
      <underlying-type type-id='9cac1fee'/>
      <enumerator name='NORMKIT_CPU' value='0'/>
      <enumerator name='NORMKIT_CUDA' value='1'/>
    </enum-decl>
    <enum-decl name='normkit_dtype' id='10c868f1'>
      <underlying-type type-id='9cac1fee'/>
      <enumerator name='NORMKIT_F32' value='1'/>
      <enumerator name='NORMKIT_F16' value='2'/>
      <enumerator name='NORMKIT_BF16' value='3'/>
      <enumerator name='NORMKIT_F64' value='4'/>
      <enumerator name='NORMKIT_I8' value='5'/>
      <enumerator name='NORMKIT_E4M3' value='6'/>
      <enumerator name='NORMKIT_E5M2' value='7'/>
      <enumerator name='NORMKIT_BOOL' value='8'/>
      <enumerator name='NORMKIT_I32' value='9'/>
      <enumerator name='NORMKIT_I64' value='10'/>
    </enum-decl>
    <enum-decl name='normkit_flags' id='aa74cabe'>
      <underlying-type type-id='9cac1fee'/>
      <enumerator name='NORMKIT_ACCUMULATE' value='1'/>
      <enumerator name='NORMKIT_INFERENCE' value='2'/>
      <enumerator name='NORMKIT_BIASED_RUNNING_VAR' value='4'/>
      <enumerator name='NORMKIT_ZERO_CENTERED' value='8'/>
      <enumerator name='NORMKIT_NO_BIAS' value='16'/>
      <enumerator name='NORMKIT_NO_SHIFT' value='32'/>
      <enumerator name='NORMKIT_GATE_FIRST' value='64'/>
      <enumerator name='NORMKIT_L2' value='128'/>
      <enumerator name='NORMKIT_L2_EPS_UNDER_ROOT' value='256'/>
      <enumerator name='NORMKIT_GIVEN_SCALES' value='512'/>
    </enum-decl>
    <typedef-decl name='normkit_activation' type-id='8f2102d7' id='c3fa9bd3'/>
    <typedef-decl name='normkit_backend' type-id='f73a9575' id='997c9e19'/>
    <typedef-decl name='normkit_dtype' type-id='10c868f1' id='62fe8935'/>
    <type-decl name='unnamed-enum-underlying-type-32' is-anonymous='yes' size-in-bits='32' alignment-in-bits='32' id='9cac1fee'/>
    <type-decl name='void' id='48b5725f'/>
    <function-decl name='normkit_enums' mangled-name='normkit_enums' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_enums'>
      <parameter type-id='62fe8935'/>
      <parameter type-id='997c9e19'/>
      <parameter type-id='aa74cabe'/>
      <parameter type-id='c3fa9bd3'/>
      <return type-id='48b5725f'/>
    </function-decl>
  </abi-instr>
  <abi-instr address-size='64' path='api.c' language='LANG_C11'>
    <type-decl name='char' size-in-bits='8' id='a84c031d'/>
    <type-decl name='double' size-in-bits='64' id='a0eb0f08'/>
    <enum-decl name='normkit_norm' id='c87fedd5'>
      <underlying-type type-id='9cac1fee'/>
      <enumerator name='NORMKIT_LAYER_NORM' value='1'/>
      <enumerator name='NORMKIT_RMS_NORM' value='2'/>
      <enumerator name='NORMKIT_GROUP_NORM' value='3'/>
      <enumerator name='NORMKIT_INSTANCE_NORM' value='4'/>
      <enumerator name='NORMKIT_BATCH_NORM' value='5'/>
    </enum-decl>
    <enum-decl name='normkit_status' id='b4139ed1'>
      <underlying-type type-id='9cac1fee'/>
      <enumerator name='NORMKIT_OK' value='0'/>
      <enumerator name='NORMKIT_INVALID_ARGUMENT' value='1'/>
      <enumerator name='NORMKIT_OUT_OF_MEMORY' value='2'/>
      <enumerator name='NORMKIT_UNSUPPORTED' value='3'/>
      <enumerator name='NORMKIT_DEVICE_ERROR' value='4'/>
    </enum-decl>
    <type-decl name='int' size-in-bits='32' id='95e97e5e'/>
    <array-type-def dimensions='1' type-id='9da381c4' size-in-bits='512' id='e9d3a943'>
      <subrange length='8' type-id='f0981eeb' id='56e0c0b1'/>
    </array-type-def>
    <type-decl name='long int' size-in-bits='64' id='95e97e5f'/>
    <class-decl name='normkit_addresses' size-in-bits='1984' is-struct='yes' visibility='default' id='bfadc5ba'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='size' type-id='b59d7dce' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='x' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='y' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='weight' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='bias' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='mean' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='rstd' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='running_mean' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='running_var' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='residual' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='sum' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='scale' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='768'>
        <var-decl name='shift' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='832'>
        <var-decl name='moments' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='896'>
        <var-decl name='dy' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='960'>
        <var-decl name='dx' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1024'>
        <var-decl name='dx_addend' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1088'>
        <var-decl name='dweight' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1152'>
        <var-decl name='dbias' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1216'>
        <var-decl name='dresidual' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1280'>
        <var-decl name='dscale' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1344'>
        <var-decl name='dshift' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1408'>
        <var-decl name='gradient_sums' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1472'>
        <var-decl name='gate' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1536'>
        <var-decl name='shortcut' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1600'>
        <var-decl name='dgate' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1664'>
        <var-decl name='dshortcut' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1728'>
        <var-decl name='mask' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1792'>
        <var-decl name='lengths' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1856'>
        <var-decl name='seed' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1920'>
        <var-decl name='y_scales' type-id='eaa32e2f' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='normkit_backward_args' size-in-bits='33472' is-struct='yes' visibility='default' id='e27be73d'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='size' type-id='b59d7dce' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='eps' type-id='a0eb0f08' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='axes' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='160'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='groups' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='x' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1472'>
        <var-decl name='dy' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='2688'>
        <var-decl name='weight' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='3904'>
        <var-decl name='mean' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='5120'>
        <var-decl name='rstd' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='6336'>
        <var-decl name='dx' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='7552'>
        <var-decl name='dx_addend' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='8768'>
        <var-decl name='dweight' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='9984'>
        <var-decl name='dbias' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='11200'>
        <var-decl name='running_mean' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='12416'>
        <var-decl name='running_var' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='13632'>
        <var-decl name='bias' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='14848'>
        <var-decl name='scale' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='16064'>
        <var-decl name='shift' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='17280'>
        <var-decl name='round_to' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='17312'>
        <var-decl name='activation' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='17344'>
        <var-decl name='negative_slope' type-id='a0eb0f08' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='17408'>
        <var-decl name='dresidual' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='18624'>
        <var-decl name='dscale' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='19840'>
        <var-decl name='dshift' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='21056'>
        <var-decl name='y' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='22272'>
        <var-decl name='moments' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='23488'>
        <var-decl name='gradient_sums' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='24704'>
        <var-decl name='gate' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='25920'>
        <var-decl name='shortcut' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='27136'>
        <var-decl name='dgate' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='28352'>
        <var-decl name='dshortcut' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='29568'>
        <var-decl name='group_size' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='29632'>
        <var-decl name='gate_activation' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='29696'>
        <var-decl name='mask' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='30912'>
        <var-decl name='lengths' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32128'>
        <var-decl name='length_axis' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32192'>
        <var-decl name='dropout' type-id='a0eb0f08' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32256'>
        <var-decl name='seed' type-id='147cbc02' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='normkit_context' size-in-bits='768' is-struct='yes' visibility='default' id='91da6ffd'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='size' type-id='b59d7dce' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='parallel_for' type-id='b2e054f4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='host' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='threads' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='workspace' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='workspace_size' type-id='b59d7dce' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='workspace_query' type-id='78c01427' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='backend' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='stream' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='barrier' type-id='ee4160ea' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='share' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='device' type-id='1f526493' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='normkit_forward_args' size-in-bits='23872' is-struct='yes' visibility='default' id='977232ed'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='size' type-id='b59d7dce' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='eps' type-id='a0eb0f08' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='axes' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='160'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='groups' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='x' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1472'>
        <var-decl name='y' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='2688'>
        <var-decl name='weight' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='3904'>
        <var-decl name='bias' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='5120'>
        <var-decl name='mean' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='6336'>
        <var-decl name='rstd' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='7552'>
        <var-decl name='running_mean' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='8768'>
        <var-decl name='running_var' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='9984'>
        <var-decl name='momentum' type-id='a0eb0f08' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='10048'>
        <var-decl name='residual' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='11264'>
        <var-decl name='sum' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='12480'>
        <var-decl name='scale' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='13696'>
        <var-decl name='shift' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='14912'>
        <var-decl name='round_to' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='14944'>
        <var-decl name='activation' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='14976'>
        <var-decl name='negative_slope' type-id='a0eb0f08' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='15040'>
        <var-decl name='moments' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='16256'>
        <var-decl name='gate' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='17472'>
        <var-decl name='shortcut' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='18688'>
        <var-decl name='group_size' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='18752'>
        <var-decl name='gate_activation' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='18816'>
        <var-decl name='mask' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='20032'>
        <var-decl name='lengths' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='21248'>
        <var-decl name='length_axis' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='21312'>
        <var-decl name='dropout' type-id='a0eb0f08' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='21376'>
        <var-decl name='seed' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='22592'>
        <var-decl name='y_scales' type-id='147cbc02' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='23808'>
        <var-decl name='block_size' type-id='9da381c4' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='normkit_prepared' size-in-bits='65536' is-struct='yes' visibility='default' id='371cdbe7'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='opaque' type-id='4dee7a71' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='normkit_tensor' size-in-bits='1216' is-struct='yes' visibility='default' id='01c8b84b'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='data' type-id='eaa32e2f' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='dtype' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='rank' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='shape' type-id='e9d3a943' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='strides' type-id='e9d3a943' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1152'>
        <var-decl name='extension' type-id='eaa32e2f' visibility='default'/>
      </data-member>
    </class-decl>
    <typedef-decl name='__int32_t' type-id='95e97e5e' id='33f57a65'/>
    <typedef-decl name='__int64_t' type-id='95e97e5f' id='0c9942d2'/>
    <typedef-decl name='__uint32_t' type-id='f0981eec' id='62f1140c'/>
    <typedef-decl name='__uint64_t' type-id='f0981eeb' id='8910171f'/>
    <typedef-decl name='int32_t' type-id='33f57a65' id='3ff5601b'/>
    <typedef-decl name='int64_t' type-id='0c9942d2' id='9da381c4'/>
    <typedef-decl name='normkit_addresses' type-id='bfadc5ba' id='04071235'/>
    <typedef-decl name='normkit_backward_args' type-id='e27be73d' id='b6b28d96'/>
    <typedef-decl name='normkit_barrier' type-id='b7f9d8e6' id='ee4160ea'/>
    <typedef-decl name='normkit_context' type-id='91da6ffd' id='834d4812'/>
    <typedef-decl name='normkit_forward_args' type-id='977232ed' id='2af8b2f4'/>
    <typedef-decl name='normkit_norm' type-id='c87fedd5' id='638be6f1'/>
    <typedef-decl name='normkit_parallel_for' type-id='e3e93194' id='b2e054f4'/>
    <typedef-decl name='normkit_prepared' type-id='371cdbe7' id='0d85aeee'/>
    <typedef-decl name='normkit_status' type-id='b4139ed1' id='9e70049d'/>
    <typedef-decl name='normkit_task' type-id='f5024e64' id='6436559a'/>
    <typedef-decl name='normkit_tensor' type-id='01c8b84b' id='147cbc02'/>
    <typedef-decl name='size_t' type-id='f0981eeb' id='b59d7dce'/>
    <typedef-decl name='uint32_t' type-id='62f1140c' id='8f92235e'/>
    <typedef-decl name='uint64_t' type-id='8910171f' id='9c313c2d'/>
    <array-type-def dimensions='1' type-id='9c313c2d' size-in-bits='65536' id='4dee7a71'>
      <subrange length='1024' type-id='f0981eeb' id='c60446f8'/>
    </array-type-def>
    <type-decl name='unsigned int' size-in-bits='32' id='f0981eec'/>
    <type-decl name='unsigned long int' size-in-bits='64' id='f0981eeb'/>
    <qualified-type-def type-id='a84c031d' const='yes' id='9b45d938'/>
    <pointer-type-def type-id='9b45d938' size-in-bits='64' id='80f4b756'/>
    <qualified-type-def type-id='3ff5601b' const='yes' id='922df12b'/>
    <pointer-type-def type-id='922df12b' size-in-bits='64' id='1f526493'/>
    <qualified-type-def type-id='04071235' const='yes' id='b406e885'/>
    <pointer-type-def type-id='b406e885' size-in-bits='64' id='15e04b7d'/>
    <qualified-type-def type-id='b6b28d96' const='yes' id='b73ce346'/>
    <pointer-type-def type-id='b73ce346' size-in-bits='64' id='e0da0304'/>
    <qualified-type-def type-id='834d4812' const='yes' id='288b4a42'/>
    <pointer-type-def type-id='288b4a42' size-in-bits='64' id='3b4621b8'/>
    <qualified-type-def type-id='2af8b2f4' const='yes' id='46e2fae4'/>
    <pointer-type-def type-id='46e2fae4' size-in-bits='64' id='6550d24a'/>
    <qualified-type-def type-id='0d85aeee' const='yes' id='1bcdbc5e'/>
    <pointer-type-def type-id='1bcdbc5e' size-in-bits='64' id='38dfaa9c'/>
    <qualified-type-def type-id='147cbc02' const='yes' id='c02cb0d2'/>
    <pointer-type-def type-id='c02cb0d2' size-in-bits='64' id='7e5a9668'/>
    <pointer-type-def type-id='0d85aeee' size-in-bits='64' id='3cbe7b4f'/>
    <pointer-type-def type-id='b59d7dce' size-in-bits='64' id='78c01427'/>
    <pointer-type-def type-id='a56ec89a' size-in-bits='64' id='f5024e64'/>
    <pointer-type-def type-id='c5c76c9c' size-in-bits='64' id='b7f9d8e6'/>
    <pointer-type-def type-id='77352362' size-in-bits='64' id='e3e93194'/>
    <pointer-type-def type-id='48b5725f' size-in-bits='64' id='eaa32e2f'/>
    <function-decl name='normkit_layer_norm' mangled-name='normkit_layer_norm' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_layer_norm'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='6550d24a'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_layer_norm_backward' mangled-name='normkit_layer_norm_backward' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_layer_norm_backward'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='e0da0304'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_rms_norm' mangled-name='normkit_rms_norm' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_rms_norm'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='6550d24a'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_rms_norm_backward' mangled-name='normkit_rms_norm_backward' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_rms_norm_backward'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='e0da0304'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_group_norm' mangled-name='normkit_group_norm' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_group_norm'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='6550d24a'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_group_norm_backward' mangled-name='normkit_group_norm_backward' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_group_norm_backward'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='e0da0304'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_instance_norm' mangled-name='normkit_instance_norm' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_instance_norm'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='6550d24a'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_instance_norm_backward' mangled-name='normkit_instance_norm_backward' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_instance_norm_backward'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='e0da0304'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_batch_norm' mangled-name='normkit_batch_norm' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_batch_norm'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='6550d24a'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_batch_norm_backward' mangled-name='normkit_batch_norm_backward' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_batch_norm_backward'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='e0da0304'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_prepare' mangled-name='normkit_prepare' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_prepare'>
      <parameter type-id='3cbe7b4f'/>
      <parameter type-id='638be6f1'/>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='6550d24a'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_prepare_backward' mangled-name='normkit_prepare_backward' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_prepare_backward'>
      <parameter type-id='3cbe7b4f'/>
      <parameter type-id='638be6f1'/>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='e0da0304'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_run' mangled-name='normkit_run' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_run'>
      <parameter type-id='38dfaa9c'/>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='15e04b7d'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_batch_norm_moments' mangled-name='normkit_batch_norm_moments' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_batch_norm_moments'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='6550d24a'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_batch_norm_merge_moments' mangled-name='normkit_batch_norm_merge_moments' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_batch_norm_merge_moments'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='7e5a9668'/>
      <parameter type-id='7e5a9668'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_batch_norm_gradient_sums' mangled-name='normkit_batch_norm_gradient_sums' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_batch_norm_gradient_sums'>
      <parameter type-id='3b4621b8'/>
      <parameter type-id='e0da0304'/>
      <return type-id='9e70049d'/>
    </function-decl>
    <function-decl name='normkit_version' mangled-name='normkit_version' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_version'>
      <return type-id='80f4b756'/>
    </function-decl>
    <function-type size-in-bits='64' id='a56ec89a'>
      <parameter type-id='9da381c4'/>
      <parameter type-id='9da381c4'/>
      <parameter type-id='eaa32e2f'/>
      <return type-id='48b5725f'/>
    </function-type>
    <function-type size-in-bits='64' id='c5c76c9c'>
      <parameter type-id='eaa32e2f'/>
      <return type-id='48b5725f'/>
    </function-type>
    <function-type size-in-bits='64' id='77352362'>
      <parameter type-id='eaa32e2f'/>
      <parameter type-id='9da381c4'/>
      <parameter type-id='6436559a'/>
      <parameter type-id='eaa32e2f'/>
      <return type-id='48b5725f'/>
    </function-type>
  </abi-instr>
  <abi-instr address-size='64' path='error.c' language='LANG_C11'>
    <function-decl name='normkit_last_error' mangled-name='normkit_last_error' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_last_error'>
      <return type-id='80f4b756'/>
    </function-decl>
  </abi-instr>
  <abi-instr address-size='64' path='absent.c' language='LANG_C11'>
    <function-decl name='normkit_check_cuda' mangled-name='normkit_check_cuda' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_check_cuda'>
      <return type-id='9e70049d'/>
    </function-decl>
  </abi-instr>
  <abi-instr address-size='64' path='features.c' language='LANG_C11'>
    <function-decl name='normkit_isa' mangled-name='normkit_isa' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_isa'>
      <return type-id='80f4b756'/>
    </function-decl>
  </abi-instr>
  <abi-instr address-size='64' path='pool.c' language='LANG_C11'>
    <typedef-decl name='normkit_pool' type-id='c5000060' id='f9b21849'/>
    <qualified-type-def type-id='f9b21849' const='yes' id='d235de19'/>
    <pointer-type-def type-id='d235de19' size-in-bits='64' id='1dccca49'/>
    <pointer-type-def type-id='f9b21849' size-in-bits='64' id='fd048da6'/>
    <class-decl name='normkit_pool' is-struct='yes' visibility='default' is-declaration-only='yes' id='c5000060'/>
    <function-decl name='normkit_pool_run' mangled-name='normkit_pool_run' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_pool_run'>
      <parameter type-id='eaa32e2f'/>
      <parameter type-id='9da381c4'/>
      <parameter type-id='6436559a'/>
      <parameter type-id='eaa32e2f'/>
      <return type-id='48b5725f'/>
    </function-decl>
    <function-decl name='normkit_pool_create' mangled-name='normkit_pool_create' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_pool_create'>
      <parameter type-id='9da381c4'/>
      <return type-id='fd048da6'/>
    </function-decl>
    <function-decl name='normkit_pool_destroy' mangled-name='normkit_pool_destroy' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_pool_destroy'>
      <parameter type-id='fd048da6'/>
      <return type-id='48b5725f'/>
    </function-decl>
    <function-decl name='normkit_pool_threads' mangled-name='normkit_pool_threads' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='normkit_pool_threads'>
      <parameter type-id='1dccca49'/>
      <return type-id='9da381c4'/>
    </function-decl>
  </abi-instr>
</abi-corpus>
