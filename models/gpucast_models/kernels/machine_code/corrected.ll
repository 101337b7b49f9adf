; A calibration's corrections, as calibration/correction.py defines them. Only calibrated routes compile this.
; Two headers follow the two forests: one corrects runtime, and the other power.

%Correction = type { ptr, ptr, i64, i64 }  ; settings, terms' numbers, terms, unused
%Place = type <{ [$regimes x double], [$features x double] }>
%Settings = type <{ [$features x double], [$regimes x double], [$regimes x double], double, double }>
; The terms' numbers are the weights, then the matrix of doubt, then the centres.

declare double @llvm.vector.reduce.fadd.v${features}f64(double, <$features x double>)

define internal double @dot(ptr %left, ptr %right, i64 %count) {
entry:
  br label %add
add:
  %i = phi i64 [ 0, %entry ], [ %i.next, %add ]
  %sum = phi double [ 0.0, %entry ], [ %sum.next, %add ]
  %left.p = getelementptr double, ptr %left, i64 %i
  %right.p = getelementptr double, ptr %right, i64 %i
  %a = load double, ptr %left.p
  %b = load double, ptr %right.p
  %product = fmul double %a, %b
  %sum.next = fadd double %sum, %product
  %i.next = add i64 %i, 1
  %more = icmp ult i64 %i.next, %count
  br i1 %more, label %add, label %done
done:
  ret double %sum.next
}

define internal double @by_regime(ptr %logs, ptr %place) {
  %log = call double @dot(ptr %logs, ptr %place, i64 $regimes)
  %value = call double @llvm.exp.f64(double %log)
  ret double %value
}

; Fills %terms, and returns the factor that their weighted sum is the logarithm of.
define internal double @factor(%Correction %correction, ptr %place, ptr %terms) {
entry:
  %settings = extractvalue %Correction %correction, 0
  %weights = extractvalue %Correction %correction, 1
  %count = extractvalue %Correction %correction, 2
  %rows = add i64 %count, 1
  %before.centres = mul i64 %count, %rows
  %centres = getelementptr double, ptr %weights, i64 %before.centres
  %heights = getelementptr %Settings, ptr %settings, i64 0, i32 1
  %height = call double @by_regime(ptr %heights, ptr %place)
  %logs.p = getelementptr %Place, ptr %place, i64 0, i32 1
  %logs = load <$features x double>, ptr %logs.p, align 8
  %scales = load <$features x double>, ptr %settings, align 8
  %point = fmul <$features x double> %logs, %scales
  store double 1.0, ptr %terms
  %regimes = load [$regimes x double], ptr %place
  %regimes.p = getelementptr double, ptr %terms, i64 1
  store [$regimes x double] %regimes, ptr %regimes.p
  br label %test
test:
  %term = phi i64 [ $trends, %entry ], [ %term.next, %bump ]
  %centre.p = phi ptr [ %centres, %entry ], [ %centre.next, %bump ]
  %more = icmp ult i64 %term, %count
  br i1 %more, label %bump, label %done
bump:
  %centre = load <$features x double>, ptr %centre.p, align 8
  %gaps = fsub <$features x double> %point, %centre
  %squares = fmul <$features x double> %gaps, %gaps
  %square = call reassoc double @llvm.vector.reduce.fadd.v${features}f64(double 0.0, <$features x double> %squares)
  %distance = call double @llvm.sqrt.f64(double %square)
  %falling = fneg double %distance
  %likeness = call double @llvm.exp.f64(double %falling)
  %value = fmul double %height, %likeness
  %term.p = getelementptr double, ptr %terms, i64 %term
  store double %value, ptr %term.p
  %term.next = add i64 %term, 1
  %centre.next = getelementptr double, ptr %centre.p, i64 $features
  br label %test
done:
  %log = call double @dot(ptr %weights, ptr %terms, i64 %count)
  %factor = call double @llvm.exp.f64(double %log)
  ret double %factor
}

; Writes a factor, and the square of its interval's half-width.
define internal void @factor_and_doubt(ptr %correction.p, ptr %place, ptr %out) {
entry:
  %correction = load %Correction, ptr %correction.p
  %settings = extractvalue %Correction %correction, 0
  %weights = extractvalue %Correction %correction, 1
  %count = extractvalue %Correction %correction, 2
  %terms = alloca double, i64 %count
  %products = alloca double, i64 %count
  %factor = call double @factor(%Correction %correction, ptr %place, ptr %terms)
  store double %factor, ptr %out
  br label %multiply
multiply:
  %i = phi i64 [ 0, %entry ], [ %i.next, %multiply ]
  %above = phi ptr [ %weights, %entry ], [ %row, %multiply ]
  %row = getelementptr double, ptr %above, i64 %count
  %product = call double @dot(ptr %row, ptr %terms, i64 %count)
  %product.p = getelementptr double, ptr %products, i64 %i
  store double %product, ptr %product.p
  %i.next = add i64 %i, 1
  %more = icmp ult i64 %i.next, %count
  br i1 %more, label %multiply, label %done
done:
  %of.weights = call double @dot(ptr %products, ptr %terms, i64 %count)
  %heights = getelementptr %Settings, ptr %settings, i64 0, i32 1
  %scatters = getelementptr %Settings, ptr %settings, i64 0, i32 2
  %bump.doubt.p = getelementptr %Settings, ptr %settings, i64 0, i32 3
  %noise.doubt.p = getelementptr %Settings, ptr %settings, i64 0, i32 4
  %height = call double @by_regime(ptr %heights, ptr %place)
  %scatter = call double @by_regime(ptr %scatters, ptr %place)
  %bump.doubt = load double, ptr %bump.doubt.p
  %noise.doubt = load double, ptr %noise.doubt.p
  %square = fmul double %height, %height
  %of.bumps = fmul double %square, %bump.doubt
  %of.noise = fmul double %scatter, %noise.doubt
  %of.signal = fadd double %of.weights, %of.bumps
  %doubt = fadd double %of.signal, %of.noise
  %doubt.p = getelementptr double, ptr %out, i64 1
  store double %doubt, ptr %doubt.p
  ret void
}

; Multiplies the physical estimate by the runtime's factor, so that the search for slower halves sees it,
; and writes after the features the least uncorrected answer, and the factor.
define internal void @correct(ptr %kernel, ptr %context, ptr %forests, ptr %description) {
  %correction.p = getelementptr %Correction, ptr %forests, i64 2
  %correction = load %Correction, ptr %correction.p
  %count = extractvalue %Correction %correction, 2
  %place = alloca %Place, align 8
  %terms = alloca double, i64 %count
  call void @locate(ptr %description, ptr %place)
  %factor = call double @factor(%Correction %correction, ptr %place, ptr %terms)
  %expected = load double, ptr %description
  %corrected = fmul double %expected, %factor
  store double %corrected, ptr %description
  %floor.p = getelementptr double, ptr %description, i64 $floor_at
  call void @least(ptr %kernel, ptr %context, ptr %floor.p)
  %factor.p = getelementptr double, ptr %floor.p, i64 1
  store double %factor, ptr %factor.p
  ret void
}

define internal double @corrected_runtime(ptr %kernel, ptr %forests, ptr %bounds, ptr %description) {
  %floor.p = getelementptr double, ptr %description, i64 $floor_at
  %factor.p = getelementptr double, ptr %floor.p, i64 1
  %floor = load double, ptr %floor.p
  %factor = load double, ptr %factor.p
  %corrected = call double @runtime(ptr null, ptr %forests, ptr null, ptr %description)
  %learned = fdiv double %corrected, %factor
  %free.ms = call double @larger(double %learned, double %floor)
  %bounded.ms = call double @bounded(ptr %kernel, ptr %bounds, double %free.ms)
  %ms = fmul double %bounded.ms, %factor
  ret double %ms
}

; What a route's trees say of this one kernel, or %least if that is more.
define internal double @alone(ptr %kernel, ptr %context, ptr %forests, double %least) {
  %description = alloca double, i64 $description_length
  call void @describe(ptr %kernel, ptr %context, ptr @unknown, ptr %description)
  %learned = call double @runtime(ptr null, ptr %forests, ptr null, ptr %description)
  %ms = call double @larger(double %learned, double %least)
  ret double %ms
}

; Adds the fields of an Adjustment to what the trees learned.
define internal void @adjust(ptr %forests, ptr %description, ptr %learned) {
  %place = alloca %Place, align 8
  call void @locate(ptr %description, ptr %place)
  %runtime = getelementptr %Correction, ptr %forests, i64 2
  %power = getelementptr %Correction, ptr %forests, i64 3
  %runtime.out = getelementptr double, ptr %learned, i64 2
  %power.out = getelementptr double, ptr %learned, i64 4
  call void @factor_and_doubt(ptr %runtime, ptr %place, ptr %runtime.out)
  call void @factor_and_doubt(ptr %power, ptr %place, ptr %power.out)
  ret void
}
