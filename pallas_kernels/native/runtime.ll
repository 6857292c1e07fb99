; The run-time half of every kernel: it reads XLA's call frame and runs the programs on XLA's thread pool.
;
; The programs are dealt out in order, one range to each seat. The caller takes the first seat, and each worker
; the next that is free. A thread runs its own range from the front, so that its blocks are neighbours, and are
; those that it had in the kernel before. Then it helps with the other ranges, from the back.
;
; Workers are woken as a tree: a thread asks for a few more once it has claimed its first program. That program
; keeps the caller waiting, and so XLA's call frame alive.
;
; A thread waits only for programs that were claimed, so a busy pool cannot deadlock it. A worker may start
; after the call has returned, so the job is reference-counted, and a worker that claims nothing touches nothing
; else.

; From xla/ffi/api/c_api.h.
%Version = type { i64, ptr, i32, i32 }            ; size, extension, major, minor
%Api = type { i64, ptr, %Version, ptr, [13 x ptr] } ; functions: 0 Error_Create, 2 Error_Destroy,
                                                  ;   11 ThreadPool_Schedule, 12 ThreadPool_NumThreads
%List = type { i64, ptr, i64, ptr, ptr }          ; size, extension, count, types, buffers
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List } ; size, extension, api, context, stage, args, rets
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }   ; size, extension, dtype, data, rank, dims
%Arguments = type { i64, ptr, ptr, ptr, ptr }     ; size, extension, then up to three fields

; The programs claimed, and of them those from the back. It fills a cache line.
%Range = type { i64, i64, [6 x i64] }
; 0 references, 1 seats taken, 2 finished programs, 3 error, 4 program, 5 buffers, 6 programs,
; 7 scratch bytes, 8 seats, 9 seats offered, 10 the call frame, 11 the seats' ranges
%Job = type { i64, i64, i64, ptr, ptr, ptr, i64, i64, i64, i64, ptr, [0 x %Range] }

@scratch_key = internal global i64 0
@is_linux = internal global i1 false
@no_memory = private constant [33 x i8] c"no memory for a kernel's scratch\00"
; The element size of each XLA_FFI_DataType up to BF16.
@element_bytes = private constant [17 x i8] c"\00\01\01\02\04\08\01\02\04\08\02\04\08\00\00\08\02"

declare ptr @calloc(i64, i64)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @memset(ptr, i32, i64)
declare i32 @madvise(ptr, i64, i32)
declare i32 @sched_yield()
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

define i32 @initialize(i1 zeroext %linux) nounwind {
  store i1 %linux, ptr @is_linux
  %status = call i32 @pthread_key_create(ptr @scratch_key, ptr @free)
  ret i32 %status
}

; This thread's scratch, or null. It is kept between calls, since fresh pages would fault every time.
; `bytes` is a multiple of 64, and the first cache line holds the capacity.
define internal ptr @thread_scratch(i64 %bytes) nounwind {
entry:
  %key = load i64, ptr @scratch_key
  %old = call ptr @pthread_getspecific(i64 %key)
  %none = icmp eq ptr %old, null
  br i1 %none, label %grow, label %measure
measure:
  %capacity = load i64, ptr %old
  %fits = icmp uge i64 %capacity, %bytes
  br i1 %fits, label %done, label %grow
grow:
  call void @free(ptr %old)
  %total = add i64 %bytes, 64
  %new = call ptr @aligned_alloc(i64 64, i64 %total)
  call i32 @pthread_setspecific(i64 %key, ptr %new)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %fail, label %record
record:
  store i64 %bytes, ptr %new
  br label %done
done:
  %block = phi ptr [%old, %measure], [%new, %record]
  %scratch = getelementptr i8, ptr %block, i64 64
  ret ptr %scratch
fail:
  ret ptr null
}

; Runs one program. `previous` is the last that this thread ran in this call, or -1.
define internal void @run(ptr %job, i64 %index, i64 %previous) nounwind {
entry:
  %bytes.at = getelementptr %Job, ptr %job, i32 0, i32 7
  %bytes = load i64, ptr %bytes.at
  %scratch = call ptr @thread_scratch(i64 %bytes)
  %failed = icmp eq ptr %scratch, null
  br i1 %failed, label %report, label %ready
ready:
  %program.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %program = load ptr, ptr %program.at
  %buffers.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %buffers = load ptr, ptr %buffers.at
  %error = call ptr %program(ptr %buffers, ptr %scratch, i64 %index, i64 %previous)
  %good = icmp eq ptr %error, null
  br i1 %good, label %exit, label %report
report:
  %message = phi ptr [@no_memory, %entry], [%error, %ready]
  %error.at = getelementptr %Job, ptr %job, i32 0, i32 3
  store atomic ptr %message, ptr %error.at monotonic, align 8
  br label %exit
exit:
  ret void
}

; Runs what is left of a seat's range, and returns the last program that this thread has run.
define internal i64 @drain_range(ptr %job, i64 %seat, i1 %own, i64 %earlier) nounwind {
entry:
  %programs.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %programs = load i64, ptr %programs.at
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %seats = load i64, ptr %seats.at
  %start.scaled = mul i64 %programs, %seat
  %end.scaled = add i64 %start.scaled, %programs
  %start = udiv i64 %start.scaled, %seats
  %end = udiv i64 %end.scaled, %seats
  %length = sub i64 %end, %start
  %last = sub i64 %end, 1
  %claimed.at = getelementptr %Job, ptr %job, i32 0, i32 11, i64 %seat, i32 0
  %taken.at = getelementptr %Job, ptr %job, i32 0, i32 11, i64 %seat, i32 1
  ; Looking first leaves the cache line of a finished range shared among all the threads that pass by.
  %seen = load atomic i64, ptr %claimed.at monotonic, align 8
  %open = icmp slt i64 %seen, %length
  br i1 %open, label %claim, label %pass
pass:
  ret i64 %earlier
claim:
  %done = phi i64 [0, %entry], [%more, %compute]
  %previous = phi i64 [%earlier, %entry], [%index, %compute]
  %claimed = atomicrmw add ptr %claimed.at, i64 1 monotonic
  %any = icmp slt i64 %claimed, %length
  br i1 %any, label %choose, label %exit
choose:
  %front = add i64 %start, %done
  br i1 %own, label %work, label %take
take:
  %taken = atomicrmw add ptr %taken.at, i64 1 monotonic
  %back = sub i64 %last, %taken
  br label %work
work:
  %index = phi i64 [%front, %choose], [%back, %take]
  %is.first = icmp slt i64 %previous, 0
  br i1 %is.first, label %wake, label %compute
wake:
  call void @offer(ptr %job)
  br label %compute
compute:
  call void @run(ptr %job, i64 %index, i64 %previous)
  %more = add i64 %done, 1
  br label %claim
exit:
  %finished.at = getelementptr %Job, ptr %job, i32 0, i32 2
  atomicrmw add ptr %finished.at, i64 %done release
  ret i64 %previous
}

define internal void @drain(ptr %job, i64 %own) nounwind {
entry:
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %seats = load i64, ptr %seats.at
  br label %range
range:
  %seat = phi i64 [%own, %entry], [%next, %range]
  %earlier = phi i64 [-1, %entry], [%previous, %range]
  %is.own = icmp eq i64 %seat, %own
  %previous = call i64 @drain_range(ptr %job, i64 %seat, i1 %is.own, i64 %earlier)
  %following = add i64 %seat, 1
  %next = urem i64 %following, %seats
  %round = icmp eq i64 %next, %own
  br i1 %round, label %exit, label %range
exit:
  ret void
}

define internal void @release(ptr %job) nounwind {
entry:
  %before = atomicrmw sub ptr %job, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %destroy, label %exit
destroy:
  call void @free(ptr %job)
  br label %exit
exit:
  ret void
}

; Returns once every program has finished.
define internal void @wait(ptr %job) nounwind {
entry:
  %finished.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %programs.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %programs = load i64, ptr %programs.at
  br label %check
check:
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %complete = icmp eq i64 %finished, %programs
  br i1 %complete, label %exit, label %yield
yield:
  call i32 @sched_yield()
  br label %check
exit:
  ret void
}

; It waits like the caller. Back in the pool it would soon sleep, and be late for the next kernel.
define internal void @worker(ptr %job) nounwind {
  %taken.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %seat = atomicrmw add ptr %taken.at, i64 1 monotonic
  call void @drain(ptr %job, i64 %seat)
  call void @wait(ptr %job)
  call void @release(ptr %job)
  ret void
}

; Calls function `number` of XLA's API on an argument struct of `size` bytes.
define internal ptr @api(ptr %frame, i32 %number, i64 %size, ptr %a, ptr %b, ptr %c) nounwind {
  %arguments = alloca %Arguments
  %with.size = insertvalue %Arguments zeroinitializer, i64 %size, 0
  %with.a = insertvalue %Arguments %with.size, ptr %a, 2
  %with.b = insertvalue %Arguments %with.a, ptr %b, 3
  %with.c = insertvalue %Arguments %with.b, ptr %c, 4
  store %Arguments %with.c, ptr %arguments
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %function.at = getelementptr %Api, ptr %api, i32 0, i32 4, i32 %number
  %function = load ptr, ptr %function.at
  %error = call ptr %function(ptr %arguments)
  ret ptr %error
}

define internal ptr @internal_error(ptr %frame, ptr %message) nounwind {
  %error = call ptr @api(ptr %frame, i32 0, i64 28, ptr %message, ptr inttoptr (i64 13 to ptr), ptr null)
  ret ptr %error
}

define internal ptr @context(ptr %frame) nounwind {
  %context.at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.at
  ret ptr %context
}

define internal void @discard(ptr %frame, ptr %error) nounwind {
  call ptr @api(ptr %frame, i32 2, i64 24, ptr %error, ptr null, ptr null)
  ret void
}

; One for each thread of the pool, up to `workers`. Without a pool the caller works alone.
define internal i64 @seats(ptr %frame, i64 %workers) nounwind {
entry:
  %threads.at = alloca i64
  %single = icmp sle i64 %workers, 1
  br i1 %single, label %alone, label %ask
ask:
  %context = call ptr @context(ptr %frame)
  %no.pool = call ptr @api(ptr %frame, i32 12, i64 32, ptr %context, ptr %threads.at, ptr null)
  %pool = icmp eq ptr %no.pool, null
  br i1 %pool, label %count, label %refused
count:
  %threads = load i64, ptr %threads.at
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %workers)
  %seats = call i64 @llvm.smax.i64(i64 %wanted, i64 1)
  ret i64 %seats
refused:
  call void @discard(ptr %frame, ptr %no.pool)
  br label %alone
alone:
  ret i64 1
}

; Asks the pool for up to four workers. Each costs this thread a system call, and the tree is then at most four
; deep. The range of one that never comes is run by the others.
define internal void @offer(ptr %job) nounwind {
entry:
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %seats = load i64, ptr %seats.at
  %offered.at = getelementptr %Job, ptr %job, i32 0, i32 9
  %first = atomicrmw add ptr %offered.at, i64 4 monotonic
  %beyond = add i64 %first, 4
  %end = call i64 @llvm.smin.i64(i64 %beyond, i64 %seats)
  %frame.at = getelementptr %Job, ptr %job, i32 0, i32 10
  %frame = load ptr, ptr %frame.at
  %context = call ptr @context(ptr %frame)
  br label %head
head:
  %started = phi i64 [%first, %entry], [%more, %schedule]
  %short = icmp slt i64 %started, %end
  br i1 %short, label %schedule, label %exit
schedule:
  atomicrmw add ptr %job, i64 1 monotonic
  %refusal = call ptr @api(ptr %frame, i32 11, i64 40, ptr %context, ptr @worker, ptr %job)
  %more = add i64 %started, 1
  %taken = icmp eq ptr %refusal, null
  br i1 %taken, label %head, label %refused
refused:
  call void @release(ptr %job)
  call void @discard(ptr %frame, ptr %refusal)
  br label %exit
exit:
  ret void
}

define internal i64 @buffer_bytes(ptr %buffer) nounwind {
entry:
  %fields = load %Buffer, ptr %buffer
  %dtype = extractvalue %Buffer %fields, 2
  %rank = extractvalue %Buffer %fields, 4
  %dims = extractvalue %Buffer %fields, 5
  %element.at = getelementptr i8, ptr @element_bytes, i32 %dtype
  %element.8 = load i8, ptr %element.at
  %element = zext i8 %element.8 to i64
  br label %head
head:
  %axis = phi i64 [0, %entry], [%following, %multiply]
  %bytes = phi i64 [%element, %entry], [%product, %multiply]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %multiply, label %exit
multiply:
  %size.at = getelementptr i64, ptr %dims, i64 %axis
  %size = load i64, ptr %size.at
  %product = mul i64 %bytes, %size
  %following = add i64 %axis, 1
  br label %head
exit:
  ret i64 %bytes
}

; Asks Linux for huge pages (advice 14) under a result, as NumPy does for its large arrays. XLA maps its
; temporary buffer afresh for each call, and faulting that in 4 KB at a time is slow. The advice covers only the
; 2 MB pages that lie wholly inside the result.
define internal void @advise(ptr %data, i64 %bytes) nounwind {
entry:
  %start = ptrtoint ptr %data to i64
  %end = add i64 %start, %bytes
  %start.up = add i64 %start, 2097151
  %first = and i64 %start.up, -2097152
  %last = and i64 %end, -2097152
  %any = icmp ult i64 %first, %last
  %linux = load i1, ptr @is_linux
  %wanted = and i1 %any, %linux
  br i1 %wanted, label %ask, label %exit
ask:
  %pages = inttoptr i64 %first to ptr
  %length = sub i64 %last, %first
  call i32 @madvise(ptr %pages, i64 %length, i32 14)
  br label %exit
exit:
  ret void
}

; Copies the data pointers of a list of buffers to `out`. Results are filled with NaN if `poison`.
define internal void @collect(%List %list, ptr %out, i1 %results, i1 %poison) nounwind {
entry:
  %count = extractvalue %List %list, 2
  %buffers = extractvalue %List %list, 4
  br label %head
head:
  %i = phi i64 [0, %entry], [%following, %copy], [%following, %prepare], [%following, %fill]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %copy, label %exit
copy:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.at
  %out.at = getelementptr ptr, ptr %out, i64 %i
  store ptr %data, ptr %out.at
  %following = add i64 %i, 1
  br i1 %results, label %prepare, label %head
prepare:
  %bytes = call i64 @buffer_bytes(ptr %buffer)
  call void @advise(ptr %data, i64 %bytes)
  br i1 %poison, label %fill, label %head
fill:
  call ptr @memset(ptr %data, i32 255, i64 %bytes)
  br label %head
exit:
  ret void
}

define ptr @launch(ptr %frame, ptr %program, i64 %programs, i64 %workers, i64 %scratch, i1 %checked) nounwind {
entry:
  %seats = call i64 @seats(ptr %frame, i64 %workers)
  %job.end = getelementptr %Job, ptr null, i32 0, i32 11, i64 %seats
  %job.bytes = ptrtoint ptr %job.end to i64
  %job = call ptr @calloc(i64 1, i64 %job.bytes)
  %failed = icmp eq ptr %job, null
  br i1 %failed, label %fail, label %start
start:
  %fields = load %Frame, ptr %frame
  %inputs = extractvalue %Frame %fields, 5
  %outputs = extractvalue %Frame %fields, 6
  %input.count = extractvalue %List %inputs, 2
  %output.count = extractvalue %List %outputs, 2
  %count = add i64 %input.count, %output.count
  %buffers = alloca ptr, i64 %count
  %results = getelementptr ptr, ptr %buffers, i64 %input.count
  call void @collect(%List %inputs, ptr %buffers, i1 false, i1 false)
  call void @collect(%List %outputs, ptr %results, i1 true, i1 %checked)
  %job.0 = insertvalue %Job zeroinitializer, i64 1, 0
  %job.1 = insertvalue %Job %job.0, i64 1, 1
  %job.4 = insertvalue %Job %job.1, ptr %program, 4
  %job.5 = insertvalue %Job %job.4, ptr %buffers, 5
  %job.6 = insertvalue %Job %job.5, i64 %programs, 6
  %job.7 = insertvalue %Job %job.6, i64 %scratch, 7
  %job.8 = insertvalue %Job %job.7, i64 %seats, 8
  %job.9 = insertvalue %Job %job.8, i64 1, 9
  %job.10 = insertvalue %Job %job.9, ptr %frame, 10
  store %Job %job.10, ptr %job
  call void @drain(ptr %job, i64 0)
  call void @wait(ptr %job)
  %error.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %reported = load atomic ptr, ptr %error.at monotonic, align 8
  call void @release(ptr %job)
  %good = icmp eq ptr %reported, null
  br i1 %good, label %succeed, label %fail
fail:
  %message = phi ptr [@no_memory, %entry], [%reported, %start]
  %error = call ptr @internal_error(ptr %frame, ptr %message)
  ret ptr %error
succeed:
  ret ptr null
}
