; The control flow of a prediction. All arithmetic is in @describe, @halve and @finish, traced from Python.
; Names after a dollar sign are filled in for each kind of kernel. The two forests are the shared one
; and the series' own. @describe writes the physical estimate, then the features. A line that starts with
; $$calibrated counts only if corrected.ll is joined to this, and one with $$uncalibrated only if it is not.

declare double @forest_pair(ptr, ptr, i64)

; Another route: its context, its forests, its own bounds, and a Relation. A list of them ends with relation 0.
%Bound = type { ptr, ptr, ptr, i64 }

@unknown = constant double 1.0

define internal double @larger(double %one, double %other) {
  %above = fcmp ogt double %one, %other
  %larger = select i1 %above, double %one, double %other
  ret double %larger
}

define internal double @correction(ptr %forests, ptr %description) {
  %features = getelementptr double, ptr %description, i64 1
  %sum = call double @forest_pair(ptr %forests, ptr %features, i64 $features)
  ret double %sum
}

define internal double @runtime(ptr %kernel, ptr %forests, ptr %bounds, ptr %description) {
  %expected = load double, ptr %description
  %log = call double @correction(ptr %forests, ptr %description)
  %factor = call double @llvm.exp.f64(double %log)
  %ms = fmul double %expected, %factor
  ret double %ms
}

; A route's runtime with its floor, and no calibration or bounds. Exact only between %least and %enough.
; With a calibration every half is bounded by itself, so this looks at no halves.
define internal double @unbounded(ptr %kernel, ptr %context, ptr %forests, double %least, double %enough) {
  %floor.p = alloca double
  call void @least(ptr %kernel, ptr %context, ptr %floor.p)
  %floor = load double, ptr %floor.p
  %start = call double @larger(double %floor, double %least)
  $uncalibrated %ms = call double @longest(ptr %kernel, ptr %context, ptr %forests, ptr null, double %start, double %enough)
  $calibrated %ms = call double @alone(ptr %kernel, ptr %context, ptr %forests, double %start)
  ret double %ms
}

; Holds %start within each of %bounds in turn.
define internal double @bounded(ptr %kernel, ptr %bounds, double %start) {
entry:
  %neighbour = alloca double, i64 $half_length
  %less.p = alloca double
  %exists.p = getelementptr double, ptr %neighbour, i64 $fields
  br label %test
test:
  %bound.p = phi ptr [ %bounds, %entry ], [ %bound.next, %next ]
  %ms = phi double [ %start, %entry ], [ %ms.next, %next ]
  %bound = load %Bound, ptr %bound.p
  %context = extractvalue %Bound %bound, 0
  %forests = extractvalue %Bound %bound, 1
  %relation = extractvalue %Bound %bound, 3
  switch i64 %relation, label %other.work [
    i64 0, label %done
    i64 1, label %better.gpu
    i64 2, label %worse.gpu
    i64 3, label %worse.gpu
  ]
better.gpu:
  %raised = call double @unbounded(ptr %kernel, ptr %context, ptr %forests, double %ms, double $endless)
  br label %next
worse.gpu:
  %both.measured = icmp eq i64 %relation, 3
  %slack = select i1 %both.measured, double $slack, double 1.0
  %needed = fdiv double %ms, %slack
  %worse.ms = call double @unbounded(ptr %kernel, ptr %context, ptr %forests, double 0.0, double %needed)
  %too.slow = fcmp olt double %worse.ms, %needed
  %most = fmul double %worse.ms, %slack
  %lowered = select i1 %too.slow, double %most, double %ms
  br label %next
other.work:
  %less.work = icmp eq i64 %relation, 4
  %less = uitofp i1 %less.work to double
  store double %less, ptr %less.p
  call void @neighbour(ptr %kernel, ptr %less.p, ptr %neighbour)
  %exists = load double, ptr %exists.p
  %applies = fcmp one double %exists, 0.0
  br i1 %applies, label %ask, label %next
ask:
  %its.bounds = extractvalue %Bound %bound, 2
  %free.ms = call double @unbounded(ptr %neighbour, ptr %context, ptr %forests, double 0.0, double $endless)
  %its.ms = call double @bounded(ptr %neighbour, ptr %its.bounds, double %free.ms)
  %slower = fcmp ogt double %its.ms, %ms
  %in.order = xor i1 %less.work, %slower
  %ordered = select i1 %in.order, double %ms, double %its.ms
  br label %next
next:
  %ms.next = phi double [ %raised, %better.gpu ], [ %lowered, %worse.gpu ], [ %ms, %other.work ], [ %ordered, %ask ]
  %bound.next = getelementptr %Bound, ptr %bound.p, i64 1
  br label %test
done:
  ret double %ms
}

define void @predict(i64 %count, ptr %kernels, ptr %context, ptr %forests, ptr %bounds, ptr %answers) {
entry:
  %description = alloca double, i64 $description_length
  %learned = alloca double, i64 $learned
  %moved.p = getelementptr double, ptr %learned, i64 1
  br label %test
test:
  %i = phi i64 [ 0, %entry ], [ %i.next, %row ]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %row, label %done
row:
  %kernel = getelementptr [$fields x double], ptr %kernels, i64 %i
  %answer = getelementptr [$outputs x double], ptr %answers, i64 %i
  $uncalibrated %free.ms = call double @unbounded(ptr %kernel, ptr %context, ptr %forests, double 0.0, double $endless)
  $uncalibrated %ms = call double @bounded(ptr %kernel, ptr %bounds, double %free.ms)
  $uncalibrated %moved = fdiv double %ms, %free.ms
  $calibrated %ms = call double @longest(ptr %kernel, ptr %context, ptr %forests, ptr %bounds, double 0.0, double $endless)
  $calibrated %moved = fadd double 1.0, 0.0
  store double %ms, ptr %learned
  store double %moved, ptr %moved.p
  $calibrated call void @describe(ptr %kernel, ptr %context, ptr %learned, ptr %description)
  $calibrated call void @adjust(ptr %forests, ptr %description, ptr %learned)
  call void @finish(ptr %kernel, ptr %context, ptr %learned, ptr %answer)
  %i.next = add i64 %i, 1
  br label %test
done:
  ret void
}
