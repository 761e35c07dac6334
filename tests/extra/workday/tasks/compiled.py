"""Rust, Go, Java and C."""

from ..packages import maven_plugins
from .task import area

CRATE = {
    "Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\n[dependencies]\ngreet = "1"\n',
    "src/main.rs": "fn main() { greet::hello(); }\n#[test]\nfn hello() {}\n",
}
MODULE = {
    "go.mod": "module app\n\ngo 1.19\n",
    "main.go": """package main

import "go.example/greet"

func main() { println(greet.Hello) }
""",
}
GO_TEST = {"main_test.go": 'package main\n\nimport "testing"\n\nfunc TestHello(t *testing.T) {}\n'}
JAVA = {
    "src/main/java/App.java": """public class App {
    public static void main(String[] args) { System.out.println("hello"); }
}
""",
    "src/test/java/AppTest.java": """public class AppTest {
    @org.junit.Test public void runs() { App.main(null); }
}
""",
}
POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>example</groupId><artifactId>app</artifactId><version>1.0</version>
<properties>
<maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target>
</properties>
<dependencies><dependency>
<groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version><scope>test</scope>
</dependency></dependencies>
<build><plugins>{maven_plugins()}</plugins></build></project>
"""
GRADLE = """apply plugin: 'java'
repositories { maven { url 'https://java.example/' } }
dependencies { testImplementation 'junit:junit:4.x' }
"""
GRADLE_STATE = ("/.gradle/*.lock", "/.gradle/*.bin", "/.gradle/*/cache.properties")
C = {
    "main.c": '#include <stdio.h>\nint main(void) { puts("hello"); }\n',
    "Makefile": "app: main.o\n\t$(CC) -o $@ $^\n",
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.13)
project(app C)
add_executable(app main.c)
enable_testing()
add_test(hello app)
""",
}

rust = area("Rust", files=CRATE, skipped=("*/incremental/*",), unstable=("*/.rustc_info.json",))
go = area("Go", files=MODULE)
java = area("Java", files=JAVA)
c = area("C", files=C)

TASKS = [
    rust("build", "cargo build", "cargo run --offline"),
    rust("test", "cargo test -q", shows="1 passed"),
    rust(
        "new",
        "cargo new -q tool; cd tool; cargo add -q greet; cargo check -q; cargo tree",
        files={},
        shows="greet v1",
    ),
    rust("vendor", "cargo vendor -q --respect-source-config; ls vendor", shows="greet"),
    rust(
        "install-in-the-project",
        "cargo install -q --root .tools greet; .tools/bin/greet",
    ),
    rust(
        "install",
        "cargo install -q greet",
        "~/.cargo/bin/greet; cargo install --list",
    ),
    go("build", "go mod tidy; go mod download", "GOPROXY=off go build; ./app"),
    go("first-use", "go get go.example/greet", "GOPROXY=off go run .", caches=False),
    go("test", "go mod tidy; go test -vet=off; gofmt -l .", files=MODULE | GO_TEST, shows="PASS"),
    go("vendor", "go mod tidy; go mod vendor; cat vendor/modules.txt", shows="greet"),
    go("run-a-tool", "go run go.example/greet/cmd/greet@v1.0.0"),
    go(
        "install",
        "go install go.example/greet/cmd/greet@v1.0.0",
        "~/go/bin/greet",
    ),
    java("javac", "javac -d out src/main/java/App.java; java -cp out App"),
    java(
        "mvn-install",
        "mvn -B -q install",
        "java -cp ~/.m2/repository/example/app/1.0/app-1.0.jar App",
        files=JAVA | {"pom.xml": POM},
        unstable=("*.jar", "*/surefire-reports/*"),
    ),
    java(
        "gradle",
        "gradle -q build; gradle -q jar; java -cp build/libs/project.jar App",
        files=JAVA | {"build.gradle": GRADLE},
        unstable=("*.jar", "*.html", "*/TEST-*.xml", "*/results.bin", *GRADLE_STATE),
    ),
    c("make", "make -j2; ./app"),
    c(
        "cmake",
        "cmake -B build; cmake --build build; ctest --test-dir build -Q; build/app",
        unstable=("*.log", "*.yaml", "*/CTestCostData.txt"),
    ),
    c("compiler-error", "cc -Dputs=+ -Dmain=1 main.c", status=1, shows="error"),
    c("sanitizer", "cc -fsanitize=address,undefined main.c; ./a.out"),
    c(
        "gdb",
        "cc -g main.c; gdb -q -batch -ex 'break main' -ex run -ex bt ./a.out",
        shows="#0  main",
        asks=["run gdb"],
    ),
    c(
        "strace",
        "cc main.c; strace -e trace=write ./a.out",
        shows='write(1, "hello',
        asks=["run strace"],
    ),
]
